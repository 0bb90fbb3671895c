"""A trial changes nothing of the user's, whoever does the writing. These scripts need no torch."""

import os
import subprocess
import sys

import pytest

from tests.support.commands import COMMAND, leftovers, on_own_gpus, spawn, words
from trainsweep.process.confinement import NO_OVERLAY_VARIABLE, landlock_version

needs_landlock = pytest.mark.skipif(landlock_version() < 3, reason="needs Landlock 3 or later")
LARGE = b"weights" * 2**18


@pytest.fixture(params=["", "1"], ids=["overlay", "mirror"])
def trial(request, tmp_path):
    work = tmp_path / "work"
    for folder in ("work/out", "work/many", "elsewhere", "data", "temporary", "cache"):
        (tmp_path / folder).mkdir(parents=True)
    for name in ("work/notes.txt", "work/out/log.txt", "elsewhere/best.pt", "data/train.txt"):
        (tmp_path / name).write_text("mine")
    for number in range(600):
        (work / "many" / str(number)).write_text("mine")
    (work / "best.pt").write_bytes(LARGE)

    def run(code, *options):
        (work / "train.py").write_text(code)
        before = contents(tmp_path)
        variables = {NO_OVERLAY_VARIABLE: request.param, "TMPDIR": str(tmp_path / "temporary")}
        command = "run", *options, "--", sys.executable, "train.py", work
        done = spawn(*command, cwd=work, XDG_CACHE_HOME=str(tmp_path / "cache"), **variables)
        after = contents(tmp_path)
        changed = {name for name in before | after if before.get(name) != after.get(name)}
        assert (done.returncode, "Traceback" in done.stderr.partition("last lines")[0]) == (
            2,
            False,
        )
        return words(done.stderr), changed

    return run


def contents(root):
    return {
        str(path.relative_to(root)): (path.stat().st_mode, path.is_file() and path.read_bytes())
        for path in root.rglob("*")
    }


def test_writes_in_the_working_folder_succeed_and_vanish(trial):
    code = """
import os, shutil, subprocess, sys, tempfile
assert open("../data/train.txt").read() == "mine"
open("best.pt", "ab").write(b"!")
assert os.path.getsize("best.pt") > 2**20
open("best.pt", "wb").write(b"x")
open(sys.argv[1] + "/notes.txt", "w").write("theirs")
open(os.path.dirname(os.path.abspath(__file__)) + "/many/7", "w").write("theirs")
os.remove("many/8"); os.chmod("many/9", 0o600); os.rename("many/10", "moved")
shutil.rmtree("out"); os.makedirs("out/new"); shutil.rmtree("many")
subprocess.run("echo x > notes.txt; rm best.pt; touch shell.txt", shell=True, check=True)
tempfile.mkdtemp()
print("all written")
"""
    printed, changed = trial(code)
    assert "Its last lines: all written" in printed
    assert changed == set()


@pytest.mark.parametrize(
    "call", ["open(path, 'w')", "os.remove(path)", "os.chmod(path, 0)", "os.rename(path, 'x')"]
)
def test_a_write_elsewhere_is_blocked_and_named(trial, tmp_path, call):
    path = tmp_path / "elsewhere" / "best.pt"
    printed, changed = trial(f"import os; path = {str(path)!r}; {call}")
    assert f"outside its working folder, to {path}." in printed
    assert "guard.py" not in printed
    assert "--allow-write" in printed
    assert changed == set()


@needs_landlock
def test_a_writer_outside_python_is_blocked_too(trial, tmp_path):
    script = f"cd {tmp_path}/elsewhere; rm best.pt; touch new; echo x > best.pt"
    printed, changed = trial(
        f"import subprocess, sys; sys.exit(subprocess.call({script!r}, shell=True))"
    )
    assert "best.pt: Permission denied" in printed
    assert "--allow-write" in printed
    assert changed == set()


def test_allowed_paths_and_caches_are_written_for_real(trial, tmp_path):
    names = {"elsewhere/new", "work/out/new", "cache/download"}
    code = "\n".join(f"open({str(tmp_path / name)!r}, 'w').write('x')" for name in names)
    assert trial(code, "--allow-write=../elsewhere", "--allow-write=out")[1] == names


def test_trackers_are_off_whatever_the_script_asks(trial, tmp_path):
    (tmp_path / "work" / "wandb.py").write_text("def init(**options): print(options['mode'])")
    code = "import os, wandb; wandb.init(mode='online'); print(os.environ['WANDB_MODE'])"
    assert "Its last lines: disabled | disabled" in trial(code)[0]


def test_no_process_outlives_a_trial(tmp_path):
    command = "sh", "-c", "setsid sleep 600 & (sleep 600 &)"
    assert spawn("run", "--", *command, cwd=tmp_path, **{NO_OVERLAY_VARIABLE: ""}).returncode == 2
    assert leftovers(tmp_path) == []


@needs_landlock
@pytest.mark.parametrize("no_overlay", ["", "1"])
def test_a_workload_under_against_cannot_change_the_working_tree(tmp_path, no_overlay):
    for name in ("repo", "scratch", "beside"):
        (tmp_path / name).mkdir()
    (tmp_path / "repo" / "best.pt").write_text("mine")
    code = """
import os, pathlib; from trainsweep.process.confinement import protect_only
protect_only(pathlib.Path("repo").resolve(), pathlib.Path("scratch").resolve())
os.system("echo x > repo/best.pt; touch repo/new beside/new")
"""
    environment = os.environ | {NO_OVERLAY_VARIABLE: no_overlay}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, check=True)
    assert [(p.name, p.read_text()) for p in (tmp_path / "repo").iterdir()] == [("best.pt", "mine")]
    assert (tmp_path / "beside" / "new").exists()


STARTS_CUDA = "import ctypes; print('cuInit gave', ctypes.CDLL('libcuda.so.1').cuInit(0))"


@needs_landlock
@pytest.mark.simulated
def test_a_script_can_be_the_first_to_use_the_gpu_since_boot(tmp_path):
    (tmp_path / "train.py").write_text(f"{STARTS_CUDA}; exit(1)")
    arguments = "run", "--", sys.executable, "train.py"
    done = spawn(*arguments, cwd=tmp_path, command=on_own_gpus(*COMMAND))
    assert "cuInit gave 0" in words(done.stderr)


@needs_landlock
@pytest.mark.simulated
def test_a_workload_under_against_can_be_the_first_too(tmp_path):
    for name in ("repo", "scratch"):
        (tmp_path / name).mkdir()
    code = f"""
import pathlib; from trainsweep.process.confinement import protect_only
protect_only(pathlib.Path("repo").resolve(), pathlib.Path("scratch").resolve())
{STARTS_CUDA}
"""
    command = on_own_gpus(sys.executable)
    done = spawn("-c", code, cwd=tmp_path, command=command, **{NO_OVERLAY_VARIABLE: "1"})
    assert done.stdout == "cuInit gave 0\n", done.stderr
