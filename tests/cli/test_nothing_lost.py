"""Runs that are interrupted, killed, doubled or short of disk, with real processes."""

import json
import os
import resource
import shutil
import signal
import sys
import time
from dataclasses import replace

import pytest

import trainsweep
from tests.support.commands import call, leftovers, spawn, start, wait_until
from tests.support.results import MACHINE, around, case, save
from trainsweep import suite
from trainsweep.errors import InputError
from trainsweep.result.header import RunHeader
from trainsweep.result.journal import Trial
from trainsweep.result.saving import open_journal, resume_journal

RUN = "run", "s.toml", "--device=cpu", "--out=r.json"
PYTEST = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", str(suite.BENCHMARKS)]


@pytest.fixture
def folder(tmp_path):
    shutil.copy(suite.ROOT / "tests" / "support" / "faulty.py", tmp_path)
    (tmp_path / "s.toml").write_text(
        'workload = "faulty.py"\nrepeats = 1\nmin_time = 0.4\n[baseline]\nnum_workers = 1\n'
        "[grid]\nbatch_size = [4, 8, 16, 64, 128, 256]"
    )
    return tmp_path


def journal_lines(folder):
    return [
        line for file in folder.glob("*.journal") for line in file.read_text().split("\n")[1:-1]
    ]


@pytest.mark.slow
def test_a_run_outlasts_ctrl_c_sigterm_and_sigkill(folder):
    (folder / "r.json").write_text("an earlier result")
    kept = []
    for number, status in ((signal.SIGKILL, -9), (signal.SIGINT, 130), (signal.SIGTERM, 143)):
        with start(*RUN, *["--resume"] * bool(kept), cwd=folder) as run:
            assert wait_until(lambda: len(journal_lines(folder)) > len(kept))  # noqa: B023
            run.send_signal(number)
            assert "Traceback" not in run.communicate(timeout=60)[1]
        assert (run.returncode, leftovers(folder)) == (status, [])
        assert journal_lines(folder)[: len(kept)] == kept
        kept = journal_lines(folder)
        if number == signal.SIGKILL:
            assert not (folder / "r.json").exists()
            assert (folder / "r.json.earlier").read_text() == "an earlier result"
        else:
            assert json.loads((folder / "r.json").read_text())["trainsweep"]["partial"]
            assert (trainsweep.load(folder / "r.json").status == "ok").sum() == len(kept)
    assert spawn(*RUN, "--resume", cwd=folder).returncode == 0
    table = trainsweep.load(folder / "r.json")
    assert table.status.tolist() == ["ok"] * 7
    assert table.seconds[: len(kept)].tolist() == [
        json.loads(line)["seconds_per_sample"] for line in kept
    ]
    assert not [*folder.glob("*.journal"), *folder.glob("*.earlier")]


@pytest.mark.slow
def test_an_edit_stops_the_run_before_it_mixes_two_trainings(folder):
    file, command = folder / "faulty.py", (*RUN, "--set=batch_size=4,8")
    code = file.read_text()
    with start(*command, cwd=folder) as run:
        assert wait_until(lambda: journal_lines(folder))
        file.write_text(code.replace("Linear(4, 1)", "Linear(4, 999)"))
        assert "faulty.py changed while faulty was measured" in run.communicate(timeout=60)[1]
    assert run.returncode == 2
    assert trainsweep.load(folder / "r.json").status.tolist() == ["ok", "not_run", "not_run"]
    file.write_text(code)
    assert spawn(*command, "--resume", cwd=folder).returncode == 0


HEADER = RunHeader(label="", scenario={"name": "s", "repeats": 2}, code={"w": "1"}, machine=MACHINE)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"scenario": {"name": "s", "repeats": 3}}, "the scenario or options"),
        ({"version": "0.0.9"}, r"the release of trainsweep \(.*0.0.9\)"),
        ({"code": {"w": "2"}}, "the workload's code"),
        ({"machine": MACHINE | {"torch": "3"}}, r"the machine \(torch\)"),
    ],
)
def test_resume_refuses_what_has_changed(tmp_path, change, named):
    open_journal(tmp_path / "r.json", HEADER).held.close()
    with pytest.raises(InputError, match=f"{named} changed"):
        resume_journal(tmp_path / "r.json", replace(HEADER, **change))


def test_resume_drops_a_line_that_a_kill_tore(tmp_path):
    trial = Trial(case="a", number=0, status="ok")
    journal = open_journal(tmp_path / "r.json", HEADER)
    journal.held.write(b'{"case": "a", "num')
    journal.held.close()
    for count in (1, 2):
        resumed, _ = resume_journal(tmp_path / "r.json", HEADER)
        resumed.append(trial)
        resumed.held.close()
        assert resumed.trials == [trial] * count


def test_two_runs_never_share_a_file(tmp_path):
    first = open_journal(tmp_path / "r.json", HEADER)
    with pytest.raises(InputError, match="another run is writing it"):
        open_journal(tmp_path / "r.json", replace(HEADER, run_id="1" * 12))
    with pytest.raises(InputError, match="still going"):
        resume_journal(tmp_path / "r.json", HEADER)
    first.held.close()


@pytest.mark.slow
def test_shards_at_once_warn_of_each_other_and_merge(folder):
    runs = [start(*RUN[:-1], f"--shard={n}/2", f"--out={n}.json", cwd=folder) for n in (1, 2)]
    errors = [run.communicate(timeout=300)[1] for run in runs]
    assert sum("Another trainsweep run is using this CPU" in text for text in errors) >= 1
    assert (
        call("merge", folder / "1.json", folder / "2.json", "--out", folder / "r.json").returncode
        == 0
    )
    assert trainsweep.load(folder / "r.json").batch_size.tolist() == [32, 4, 8, 16, 64, 128, 256]


def test_a_full_disk_is_reported_and_the_finished_trials_stay(folder):
    def limit():  # on this process alone: room for the journal's header and a trial or two
        resource.setrlimit(resource.RLIMIT_FSIZE, (11_000, 11_000))

    with start(*RUN, cwd=folder, preexec_fn=limit) as run:
        errors = run.communicate(timeout=300)[1]
    assert (run.returncode, "Traceback" in errors) == (2, False)
    assert "cannot write it: File too large" in errors
    assert trainsweep.load(next(folder.glob("*.journal"))).status[0] == "ok"
    assert not [*folder.glob("r.json"), *folder.glob(".*json")]


@pytest.mark.slow
def test_workers_start_by_spawn_and_forkserver_too(folder):
    (folder / "s.toml").write_text(
        'workload = "faulty.py"\nrepeats = 1\nmin_time = 0.05\n[grid]\nnum_workers = 1\n'
        'persistent_workers = true\nargs.start_method = ["spawn", "forkserver"]'
    )
    assert spawn(*RUN, cwd=folder).returncode == 0
    entries = json.loads((folder / "r.json").read_text())["benchmarks"]
    assert [entry["extra_info"]["start_method"] for entry in entries] == [
        None,
        "spawn",
        "forkserver",
    ]
    assert not leftovers(folder)


@pytest.mark.parametrize(
    ("option", "words"), [("--benchmark-disable", "drop the timings"), ("-n2", "without -n")]
)
def test_pytest_options_that_would_spoil_the_timings_are_refused(tmp_path, option, words):
    if option == "-n2":
        pytest.importorskip("xdist")
    done = spawn(option, cwd=tmp_path, command=PYTEST)
    assert done.returncode in (2, 4)
    assert words in done.stdout + done.stderr


@pytest.mark.parametrize("option", ["--out", "--benchmark-json"])
def test_a_refused_run_leaves_no_old_result_for_the_gate(tmp_path, option):
    old = save(tmp_path / "old.json", case(around(100)))
    stale = save(tmp_path / "r.json", case(around(101))).read_text()
    assert call("gate", old, tmp_path / "r.json").returncode == 0
    spawn("--benchmark-disable", f"{option}=r.json", cwd=tmp_path, command=PYTEST)
    assert call("gate", old, tmp_path / "r.json").returncode == 2
    assert (tmp_path / "r.json.earlier").read_text() == stale


def test_a_run_saves_its_trials_under_a_hail_of_ctrl_c(folder):
    with start(*RUN, cwd=folder, process_group=0) as run:
        assert wait_until(lambda: journal_lines(folder))
        while run.poll() is None:
            os.killpg(run.pid, signal.SIGINT)
            time.sleep(0.02)
        assert "Traceback" not in run.communicate()[1]
    assert (run.returncode in (130, -signal.SIGINT), leftovers(folder)) == (True, [])
    assert (trainsweep.load(folder / "r.json").status == "ok").sum() == len(journal_lines(folder))
