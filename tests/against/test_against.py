"""`gate --against`, on real repositories."""

import json
import os
import re
import signal
import subprocess
import sys

import pytest

import trainsweep
from tests.support.commands import ENVIRONMENT, call, spawn, start, wait_until
from trainsweep import suite
from trainsweep.against.checkout import Repository

WORKLOAD = """
import pathlib, torch
from trainsweep import Settings, Workload
{imports}

def workload():
    assert pathlib.Path("ignored/data.txt").read_text() == "data"
    assert pathlib.Path("built").exists()
    pathlib.Path("ignored/log.txt").write_text("a side's own")
    def loss(model, x):
        pause()
        return model(x).square().mean()
    return Workload(model=torch.nn.Linear(2, 1), dataset=torch.ones(4, 2), loss=loss,
                    optimizer=torch.optim.SGD, baseline=Settings(batch_size=2))
"""

# What `pip install -e` leaves behind: a finder that knows only the working tree.
EDITABLE = """
import importlib.util, sys
class Finder:
    def find_spec(self, name, path, target=None):
        if name == "project":
            return importlib.util.spec_from_file_location(name, {file!r})
sys.meta_path.append(Finder())
"""


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    return subprocess.check_output(["git", *identity, *arguments], cwd=folder, text=True)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def repository(tmp_path):
    folder = tmp_path / "repo é"
    for name, text in {
        "lib/project/__init__.py": "import time\ndef pause(): time.sleep(0.004)",
        "requirements.txt": "torch",
        **dict.fromkeys(("train.py", "gone.py", "same.py"), ""),
        ".gitignore": "ignored/",
        "ignored/data.txt": "data",
    }.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    for step in (["init", "-q", "-b", "main"], ["add", "."], ["commit", "-qm", "Start"]):
        git(folder, *step)
    (folder / "s.toml").write_text('workload = "w.py"\nmin_time = 0.1')
    return folder


@pytest.mark.slow
def test_each_side_runs_its_own_code_and_the_working_tree_is_untouched(repository, tmp_path):
    module = repository / "lib" / "project" / "__init__.py"
    module.write_text(module.read_text().replace("0.004", "0.02"))
    (repository / "requirements.txt").write_text("torch>=3")
    (repository / "w.py").write_text(WORKLOAD.format(imports="from project import pause"))
    (tmp_path / "sitecustomize.py").write_text(EDITABLE.format(file=str(module)))
    (repository / "train.py").write_text("import time; time.sleep(60)")
    (repository / "lib" / "added.py").write_text("NEW = 1")
    (repository / "gone.py").unlink()
    before = snapshot(repository)
    done = spawn(
        *("gate", "--against=main", "s.toml", "--setup=touch built", "--device=cpu"),
        *("--format=json", f"--out={tmp_path / 'out'}"),
        cwd=repository,
        PYTHONPATH=f"{ENVIRONMENT['PYTHONPATH']}:{tmp_path}",
    )
    assert done.returncode == 1, done.stderr
    (found,) = json.loads(done.stdout)["cases"]
    assert found["readings"]["seconds"]["change"] > 0.5
    assert "say nothing about them: gone.py, lib/added.py, train.py." in done.stdout
    assert "requirements.txt changed" in done.stderr
    assert "w.py is not in main" in done.stderr
    sides = [line.split("]")[0][1:] for line in done.stderr.splitlines() if line.startswith("[")]
    assert sides[:6] == ["main", "now", "now", "main", "main", "now"]
    assert snapshot(repository) == before
    assert trainsweep.load(tmp_path / "out").status.tolist() == ["ok", "ok"]


def test_a_workload_that_uses_nothing_of_the_ref_is_refused(repository):
    (repository / "w.py").write_text(WORKLOAD.format(imports="def pause(): pass"))
    done = spawn("gate", "--against=main", "s.toml", "--setup=touch built", cwd=repository)
    assert (done.returncode, "no trial imported code" in done.stderr) == (2, True)


@pytest.mark.parametrize("ref", ["origin/main", "main"])
def test_the_fetch_command_for_a_shallow_clone_works(repository, tmp_path, monkeypatch, ref):
    git(repository, "switch", "-qc", "feature")
    git(repository, "commit", "-qm", "More", "--allow-empty")
    git(tmp_path, "clone", "-q", "--depth=1", repository.as_uri(), "clone")
    monkeypatch.chdir(tmp_path / "clone")
    done = call("gate", "--against", ref, "smoke")
    assert done.returncode == 2
    subprocess.run(
        done.stderr.partition("Fetch it: ")[2], shell=True, check=True, capture_output=True
    )
    assert (
        Repository(tmp_path / "clone").commit_of(ref)
        == git(repository, "rev-parse", "main").strip()
    )


@pytest.mark.slow
def test_a_workload_that_was_renamed_is_compared_with_its_old_self(repository):
    old = WORKLOAD.format(imports="import time\ndef pause(): time.sleep(0.004)")
    (repository / "old.py").write_text(old)
    git(repository, "add", "old.py")
    git(repository, "commit", "-qm", "Add")
    git(repository, "mv", "old.py", "w.py")
    (repository / "w.py").write_text(old.replace("0.004", "0.04"))
    done = spawn("gate", "--against=main", "s.toml", "--setup=touch built", cwd=repository)
    assert (done.returncode, "regressed" in done.stdout) == (1, True), done.stderr


# The redirect changes the process for good, so each check has its own, without torch.
IN_THE_COPY = """
import sys, tempfile
from trainsweep.errors import InputError
from trainsweep.against import redirect
from trainsweep.process.jobs import Job
from trainsweep.hook.redirect import RepoCopy
from trainsweep.plan.workloads import WorkloadRef
tree, copy, installed = sys.argv[1:4]
sys.path.insert(0, installed)
scratch = {"TRAINSWEEP_SCRATCH": tempfile.mkdtemp(dir=f"{tree}/..")}
workload, repo = WorkloadRef(f"{tree}/w.py"), RepoCopy(tree, copy)
redirect.enter(Job(task=None, workload=workload, repo_copy=repo, environment=scratch))
try:
    exec(sys.argv[4])
except InputError as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("code", "printed"),
    [
        ("import package; print(package.SIDE)", "copy"),
        # As in a script's Python 3.9.
        ("del sys.stdlib_module_names; import package; print(package.SIDE)", "copy"),
        ("print(open('changed.txt').read())", "copy"),
        ("print(open(f'{tree}/same.txt').read())", "same"),
        ("open(f'{tree}/changed.txt')", "both sides would read the same"),
        ("open(f'{tree}/same.txt', 'w')", "would write"),
        ("open('linked.bin', 'ab')", "would write"),
    ],
)
def test_a_side_neither_reads_nor_writes_the_working_trees_changes(tmp_path, code, printed):
    sides = [tmp_path / name for name in ("tree", "copy", "site-packages")]
    for side in sides:
        (side / "package").mkdir(parents=True)
        (side / "package" / "__init__.py").write_text(f"SIDE = {side.name!r}")
        (side / "changed.txt").write_text(side.name)
        (side / "same.txt").write_text("same")
    (sides[0] / "linked.bin").write_text("large")
    (sides[1] / "linked.bin").symlink_to(sides[0] / "linked.bin")
    before = snapshot(sides[0])
    done = spawn("-c", IN_THE_COPY, *sides, code, cwd=sides[0], command=[sys.executable])
    assert printed in done.stdout, done.stderr
    assert snapshot(sides[0]) == before


def test_a_closed_terminal_leaves_no_copies(repository, tmp_path):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    arguments = "gate", "--against=main", "smoke", "--setup=touch begun && exec sleep 60"
    default = {"preexec_fn": lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)}
    with start(*arguments, cwd=repository, env={"TMPDIR": str(scratch)}, **default) as gate:
        assert wait_until(lambda: list(scratch.glob("*/old/begun")))
        gate.send_signal(signal.SIGHUP)
        gate.communicate(timeout=60)
    assert (gate.returncode, list(scratch.glob("trainsweep-*"))) == (129, [])


@pytest.mark.parametrize(
    ("service", "merged"), [("github", True), ("gitlab", True), ("gitlab", False)]
)
def test_the_ci_examples_compare_with_the_commit_that_the_checkout_builds_on(
    repository, service, merged
):
    fork = git(repository, "rev-parse", "HEAD").strip()
    git(repository, "switch", "-qc", "feature")
    git(repository, "commit", "-qm", "Theirs", "--allow-empty")
    target = ""
    if merged:
        git(repository, "switch", "-q", "main")
        git(repository, "commit", "-qm", "Main moves on", "--allow-empty")
        target = git(repository, "rev-parse", "HEAD").strip()
        git(repository, "merge", "-q", "--no-edit", "--no-ff", "feature")
    text = (suite.ROOT / "examples" / "ci" / f"{service}.yml").read_text()
    script = [*re.findall(r"- (BASE=.*)", text), f"echo {re.search(r'--against ([^ ]+)', text)[1]}"]
    variables = {
        "CI_MERGE_REQUEST_DIFF_BASE_SHA": fork,
        "CI_MERGE_REQUEST_TARGET_BRANCH_SHA": target,
    }
    ref = subprocess.check_output(["sh", "-c", "\n".join(script)], env=os.environ | variables)
    assert Repository(repository).commit_of(ref.decode().strip()) == (target or fork)
