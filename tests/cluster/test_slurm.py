"""Against a real one-node Slurm, which these tests start on loopback."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

import trainsweep
from tests.support.commands import spawn, start, wait_until
from tests.support.needs import require
from trainsweep import suite
from trainsweep.cluster.slurm import Queue, Resources
from trainsweep.cluster.store import Store
from trainsweep.result.read import read_result

pytestmark = pytest.mark.slow
FAULTY = suite.ROOT / "tests" / "support" / "faulty.py"
RUN = "run", "s.toml", "--device=cpu", "--on=slurm", "--partition=main", "--time=5", "--out=r.json"
SIZED = """
import torch
from trainsweep import Workload
def workload(data):
    return Workload(model=torch.nn.Linear(2, 1), dataset=torch.ones(int(data.read_text()), 2),
                    optimizer=torch.optim.SGD, loss=lambda model, x: model(x).square().mean())
"""


def configuration(folder):
    with (
        socket.create_server(("127.0.0.1", 0)) as first,
        socket.create_server(("127.0.0.1", 0)) as second,
    ):
        ports = first.getsockname()[1], second.getsockname()[1]
    settings = {
        "ClusterName": "trainsweep",
        "SlurmUser": "root",
        "SlurmctldHost": "localhost(127.0.0.1)",
        "SlurmctldPort": ports[0],
        "SlurmdPort": ports[1],
        "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
        "AuthInfo": f"socket={folder}/socket",
        "StateSaveLocation": folder,
        "SlurmdSpoolDir": f"{folder}/spool",
        "SlurmctldPidFile": f"{folder}/controller.pid",
        "SlurmdPidFile": f"{folder}/node.pid",
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "SelectType": "select/cons_tres",
        "SchedulerParameters": "batch_sched_delay=0",
        "KillWait": 2,
        "NodeName": "one NodeHostname=localhost NodeAddr=127.0.0.1 CPUs=2",
        "SlurmdParameters": "config_overrides",
        # Each job gets the whole node, and so more cores than it asked for.
        "PartitionName": "main Nodes=one Default=YES OverSubscribe=EXCLUSIVE",
    }
    return "".join(f"{key}={value}\n" for key, value in settings.items())


@pytest.fixture(scope="module")
def slurm():
    require(find_spec("submitit"), "needs submitit")
    installed = all(map(shutil.which, ("munged", "slurmctld", "slurmd", "sbatch")))
    require(installed and not os.geteuid(), "needs root, and Debian's Slurm and munge packages")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.chmod(0o755)
        (folder / "key").write_bytes(os.urandom(128))
        (folder / "key").chmod(0o600)
        (folder / "slurm.conf").write_text(configuration(folder))
        variables = {"SLURM_CONF": str(folder / "slurm.conf")}

        def ask(*command):
            done = subprocess.run(
                command, env=os.environ | variables, capture_output=True, text=True, check=False
            )
            return done.stdout.split()

        def serve(*command):
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            stack.callback(
                stack.enter_context(
                    subprocess.Popen(command, env=os.environ | variables, **quiet)
                ).terminate
            )

        files = (
            ("key-file", "key"),
            ("socket", "socket"),
            ("pid-file", "m.pid"),
            ("seed-file", "seed"),
            ("log-file", "log"),
        )
        serve("munged", "-F", "-f", *(f"--{option}={folder / name}" for option, name in files))
        assert wait_until((folder / "socket").exists, 20)
        serve("slurmctld", "-D")
        serve("slurmd", "-D", "-N", "one")
        assert wait_until(lambda: ask("sinfo", "-h", "-o%t") == ["idle"], 60)
        ask.variables = variables
        yield ask
        ask("scancel", "--user=root")
        wait_until(lambda: not ask("squeue", "-h"), 20)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "s.toml").write_text(
        f'workload = "{FAULTY}"\nrepeats = 1\nmin_time = 0.05\n[grid]\nbatch_size = [8, 16]'
    )
    return tmp_path


def arrays(folder):
    file = folder / "r.json.slurm" / "arrays.json"
    return json.loads(file.read_text()) if file.exists() else {}


def test_a_run_survives_its_submitter_and_a_lost_job_is_retried_once(slurm, folder):
    with start(*RUN, cwd=folder, env=slurm.variables) as first:
        assert wait_until(
            lambda: len(slurm("squeue", "-hr", "-o%K")) >= 3 and len(arrays(folder)) == 2
        )
        first.kill()
    slurm("scancel", *(job for job in slurm("squeue", "-hr", "-o%i") if job.endswith("_2")))
    assert "--resume" in spawn(*RUN, cwd=folder, **slurm.variables).stderr
    with start(*RUN, "--resume", cwd=folder, env=slurm.variables) as second:
        assert wait_until(lambda: len(arrays(folder)) == 3)
        name, tasks = arrays(folder).popitem()
        assert tasks == ["2"]  # and none of those that are still queued
        assert wait_until(lambda: slurm("squeue", "-h", f"--name={name}"))
        slurm("scancel", f"--name={name}")
        second.communicate(timeout=300)
    table = trainsweep.load(folder / "r.json")
    assert (second.returncode, table.status.tolist()) == (1, ["ok", "ok", "failed"])
    assert "lost or cancelled twice" in table.reason[2]
    assert "Add --on slurm" in spawn(*RUN[:3], "--out=r.json", "--resume", cwd=folder).stderr
    assert "another --seed" in spawn(*RUN, "--resume", "--seed=1", cwd=folder).stderr
    assert spawn(*RUN, "--resume", cwd=folder, **slurm.variables).returncode == 0
    assert trainsweep.load(folder / "r.json").seconds[:2].tolist() == table.seconds[:2].tolist()
    assert not [*folder.glob("*.slurm"), *folder.glob("*.earlier")]

    here = spawn("run", "s.toml", "--device=cpu", "--out=local.json", cwd=folder)
    assert here.returncode == 0, here.stderr
    ours, local = (json.loads((folder / name).read_text()) for name in ("r.json", "local.json"))
    assert (ours["trainsweep"].keys(), ours["trainsweep"]["plan"]) == (
        local["trainsweep"].keys(),
        local["trainsweep"]["plan"],
    )
    assert ours["benchmarks"][1]["extra_info"].keys() == local["benchmarks"][1]["extra_info"].keys()
    assert ours["benchmarks"][1]["extra_info"]["matmul_share"] > 0


def test_every_job_uses_the_largest_batch_that_planning_found(slurm, tmp_path):
    (tmp_path / "size.txt").write_text("64")
    counted = (
        'def workload(data, settings):\n    print(settings.batch_size, file=open("sizes", "a"))'
    )
    (tmp_path / "w.py").write_text(SIZED.replace("def workload(data):", counted))
    (tmp_path / "s.toml").write_text(
        'workload = "w.py"\ndata = "size.txt"\nrepeats = 2\nmin_time = 0.05\n'
        '[baseline]\nbatch_size = "max"'
    )
    assert spawn(*RUN, cwd=tmp_path, **slurm.variables).returncode == 0
    assert (tmp_path / "sizes").read_text().split().count("16") == 1  # each search begins there
    assert read_result(tmp_path / "r.json").cases[0].each("batch_size_used") == [64, 64]


def test_ctrl_c_cancels_what_was_submitted(slurm, folder):
    with start(*RUN, cwd=folder, env=slurm.variables) as run:
        assert wait_until(lambda: slurm("squeue", "-h"))
        run.send_signal(signal.SIGINT)
        run.communicate(timeout=60)
    assert run.returncode == 130
    assert wait_until(lambda: not slurm("squeue", "-h", "--states=pending,running"), 3)


def test_a_closed_terminal_leaves_the_jobs_to_be_resumed(slurm, folder):
    default = {"preexec_fn": lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)}
    with start(*RUN, "--cpus=99", cwd=folder, env=slurm.variables, **default) as run:
        assert any("is pending" in line for line in run.stderr)
        run.send_signal(signal.SIGHUP)
        run.communicate(timeout=60)
    (name,) = arrays(folder)
    assert (run.returncode, slurm("squeue", "-h", "-o%t", f"--name={name}")) == (129, ["PD"])
    slurm("scancel", f"--name={name}")


@pytest.fixture
def queue(slurm, tmp_path, monkeypatch):
    """Makes a queue whose tasks run a shell script, for a user with Slurm defaults of their own."""
    own = {"SQUEUE_STATES": "F", "SCANCEL_PARTITION": "other", "SBATCH_JOB_NAME": "mine"}
    for name, value in (slurm.variables | own | {"SBATCH_PARTITION": "other"}).items():
        monkeypatch.setenv(name, value)

    def make(script):
        command = ["sh", "-c", f"cd {tmp_path} && {script}"]
        monkeypatch.setattr("trainsweep.cluster.slurm.python_command", lambda *_: command)
        return Queue(Store(tmp_path), Resources("main", 0, 1, 5, None))

    return make


def test_a_task_runs_once_whatever_cores_it_gets_and_whatever_the_user_filters(queue, tmp_path):
    queue("echo ran >> runs; sleep 2; echo 1 > a.json").finish(["a"], show_progress=False)
    assert (tmp_path / "runs").read_text() == "ran\n"
    assert len(Store(tmp_path).read("arrays")) == 1


def test_jobs_are_cancelled_whatever_the_user_filters(slurm, queue):
    jobs = queue("echo 1 > a.json; sleep 100")
    jobs.finish(["a"], show_progress=False)
    jobs.cancel()
    assert wait_until(lambda: not slurm("squeue", "-h", "--states=pending,running"), 5)


def test_jobs_in_hidden_partitions_are_asked_for(queue, tmp_path, monkeypatch):
    # Root sees them in any case, so this squeue hides them as it would from anyone else.
    real, shim = shutil.which("squeue"), tmp_path / "bin" / "squeue"
    shim.parent.mkdir()
    shim.write_text(f'#!/bin/sh\ncase " $* " in *" --all "*) exec {real} "$@";; esac')
    shim.chmod(0o755)
    monkeypatch.setenv("PATH", f"{shim.parent}:{os.environ['PATH']}")
    queue("sleep 1; echo 1 > a.json").finish(["a"], show_progress=False)
    assert len(Store(tmp_path).read("arrays")) == 1


def test_a_job_that_cannot_start_says_why(slurm, folder):
    with start(*RUN, "--cpus=99", cwd=folder, env=slurm.variables) as run:
        assert any("PartitionConfig. It cannot start" in line for line in run.stderr)
        run.send_signal(signal.SIGINT)
        run.communicate(timeout=60)
    assert not (folder / "r.json.slurm").exists()


@pytest.mark.parametrize(
    ("name", "edit", "named"),
    [("size.txt", "9", "the data changed"), ("w.py", "def workload(", "w.py changed")],
)
def test_an_edit_stops_the_run_and_loses_nothing(slurm, tmp_path, name, edit, named):
    (tmp_path / "size.txt").write_text("64")
    (tmp_path / "w.py").write_text(SIZED)
    (tmp_path / "s.toml").write_text(
        'workload = "w.py"\ndata = "size.txt"\nrepeats = 2\nmin_time = 0.05'
    )
    file = tmp_path / name
    before = file.read_text()
    with start(*RUN, cwd=tmp_path, env=slurm.variables) as run:
        assert wait_until((tmp_path / "r.json.slurm" / "0.journal").exists)
        file.write_text(edit)
        assert named in run.communicate(timeout=300)[1]
    first = read_result(tmp_path / "r.json")
    assert (run.returncode, first.partial) == (2, True)
    file.write_text(before)
    assert spawn(*RUN, "--resume", cwd=tmp_path, **slurm.variables).returncode == 0
    trials = read_result(tmp_path / "r.json").cases[0].trials
    assert (len(trials), trials[0]) == (2, *first.cases[0].trials)


def test_a_command_runs_on_the_cluster_and_stays_out_of_the_result(slurm, tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch\nweight = torch.ones(2, requires_grad=True)\n"
        "while True: weight.sum().backward()"
    )
    (tmp_path / "s.toml").write_text("repeats = 1\nmin_time = 0.2")
    command = sys.executable, "train.py", "a-private-word"
    done = spawn(*RUN, "--", *command, cwd=tmp_path, **slurm.variables)
    assert done.returncode == 0, done.stderr
    table = trainsweep.load(tmp_path / "r.json")
    assert (table.case.tolist(), table.unit.tolist()) == (["train"], ["step"])
    assert "a-private-word" not in (tmp_path / "r.json").read_text()
