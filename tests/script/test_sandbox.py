"""A trial changes nothing of the user's, whoever does the writing. These scripts need no torch."""

import os
import select
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import trainsweep
from tests.support.commands import COMMAND, ENVIRONMENT, leftovers, on_own_gpus, spawn, words
from trainsweep.process.confinement import NO_OVERLAY_VARIABLE, landlock_version
from trainsweep.process.syscalls import can_hold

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


@pytest.fixture
def server():
    """A web server on loopback, with the paths that it was asked for."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            own.asked.append(self.path)
            self.send_response(204)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as own:
        own.asked, own.address = [], f"127.0.0.1:{own.server_port}"
        threading.Thread(target=own.serve_forever, args=[0.01], daemon=True).start()
        yield own
        own.shutdown()


needs_seccomp = pytest.mark.skipif(not can_hold(), reason="needs seccomp's notifications")
POSTS = {
    "python": "import http.client as h; c = h.HTTPConnection('{}'); c.request('GET', '/python')"
    "; c.getresponse()",
    "curl": "import subprocess as s; s.check_call('curl -sS --noproxy * {}/curl'.split())",
}


@needs_seccomp
@pytest.mark.parametrize("client", POSTS)
def test_a_service_is_not_reached_unless_that_is_allowed(trial, server, client):
    printed, _ = trial(POSTS[client].format(server.address))
    assert f"tried to reach {server.address}" in printed
    assert ("run it once first" in printed, "--allow-network" in printed) == (True, True)
    assert server.asked == []
    trial(POSTS[client].format(server.address), "--allow-network")
    assert server.asked == [f"/{client}"]


@needs_seccomp
@pytest.mark.parametrize("command", ["tune", "profile", "gate", "watch", "train"])
def test_only_real_runs_reach_a_service(tmp_path, server, command):
    lines = (
        f"try: {code.format(server.address)}\nexcept Exception: pass" for code in POSTS.values()
    )
    (tmp_path / "train.py").write_text("\n".join(lines))
    git = "git init -q; git add .; git -c user.name=a -c user.email=a@b commit -qm a"
    subprocess.run(git, shell=True, cwd=tmp_path, check=True)
    options = ["--against", "HEAD"] * (command == "gate")
    done = spawn(command, *options, "--", sys.executable, "train.py", cwd=tmp_path)
    is_real = command in ("watch", "train")
    assert server.asked == ["/python", "/curl"] * is_real
    assert is_real or "tried to reach" in words(done.stderr)


@needs_seccomp
@pytest.mark.parametrize("python", [[], ["-I"]], ids=["hooked", "unhooked"])
def test_datagrams_and_unix_sockets_are_kept_inside_too(tmp_path, python):
    with socket.socket(type=socket.SOCK_DGRAM) as udp, socket.socket(socket.AF_UNIX) as unix:
        udp.bind(("127.0.0.1", 0))
        folder = tempfile.TemporaryDirectory(dir="/tmp")
        unix.bind(path := f"{folder.name}/s")
        unix.listen()
        code = f"""
from socket import *
own = create_server(("127.0.0.1", 0)); create_connection(own.getsockname())
for reach in (
    lambda: socket(type=SOCK_DGRAM).sendto(b"x", {udp.getsockname()}),
    lambda: socket(AF_UNIX).connect({path!r}),
):
    try: reach()
    except PermissionError: print("refused")
"""
        done = spawn("run", "--", sys.executable, *python, "-c", code, cwd=tmp_path)
        assert "Its last lines: refused | refused" in words(done.stderr)
        assert select.select([udp, unix], [], [], 0)[0] == []


@needs_seccomp
@pytest.mark.parametrize(
    "change",
    [
        "open(path, 'w').write('x')",
        "open(path, 'a').write('x')",
        "os.remove(path)",
        "open(path + '.new', 'w').close(); os.replace(path + '.new', path)",
        "os.system(f'echo x > {path}; rm -f {path}; mv {path} {path}.gone')",
    ],
)
def test_what_was_in_a_cache_or_in_shared_memory_stays(trial, tmp_path, change):
    (cached := tmp_path / "cache" / "model.bin").write_text("mine")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        (shared := Path(folder, "data.bin")).write_text("mine")
        code = f"""
import os
for path in {[str(cached), str(shared)]}:
    try: {change}
    except PermissionError: pass
os.makedirs("{tmp_path}/cache/hub"); open("{tmp_path}/cache/hub/part", "w").write("new")
os.rename("{tmp_path}/cache/hub/part", "{tmp_path}/cache/hub/download")
"""
        trial(code)
        assert (cached.read_text(), shared.read_text()) == ("mine", "mine")
    assert (tmp_path / "cache" / "hub" / "download").read_text() == "new"


@pytest.mark.skipif(os.getuid() or not shutil.which("setpriv"), reason="needs root, to be another")
@pytest.mark.parametrize("group", [4321, 4322], ids=["own", "shared"])
def test_an_ordinary_user_can_write_in_the_folder_of_any_of_their_groups(group):
    code = """
import os
open("outputs/a", "w").write("x"); open("log.txt", "a").write("x"); os.rename("outputs", "old")
print(os.getuid(), sorted(os.listdir("old")))
"""
    with tempfile.TemporaryDirectory(dir="/tmp") as top:
        work = Path(top, "work")
        (work / "outputs").mkdir(parents=True)
        # Its right to read another's files, below, ends in the trial's user namespace.
        shutil.copytree(Path(trainsweep.__file__).parent, Path(top, "trainsweep"))
        for name, text in (("train.py", code), ("log.txt", "mine"), ("outputs/b", "mine")):
            (work / name).write_text(text)
        for path in (Path(top), *Path(top).rglob("*")):
            os.chown(path, 4321, group)
            path.chmod(0o2775)
        before = contents(work)
        # It may read this Python, wherever it is, and nothing more.
        rights = [f"--{kind}-caps=+dac_read_search" for kind in ("inh", "ambient")]
        user = "setpriv", "--reuid=4321", "--regid=4321", "--groups=4322", *rights
        command = [*user, *COMMAND, "run", "--", "/usr/bin/python3", "train.py"]
        environment = ENVIRONMENT | {"HOME": top, "PYTHONPATH": top}
        done = subprocess.run(command, cwd=work, env=environment, capture_output=True, text=True)
        assert "Its last lines: 4321 ['a', 'b']" in words(done.stderr)
        assert contents(work) == before


@needs_seccomp
def test_without_landlock_a_writer_outside_python_is_still_blocked(trial, tmp_path, monkeypatch):
    (tmp_path / "landlock.py").write_text("raise ImportError")
    monkeypatch.setitem(ENVIRONMENT, "PYTHONPATH", f"{tmp_path}:{ENVIRONMENT['PYTHONPATH']}")
    monkeypatch.setitem(ENVIRONMENT, "PYTHONDONTWRITEBYTECODE", "1")
    ways = "rm best.pt; unlink best.pt; echo x > best.pt; echo x >> best.pt; mv best.pt other"
    script = f"echo x > notes.txt && echo fine > /dev/stdout; cd {tmp_path}/elsewhere; {ways}"
    printed, changed = trial(f"import os; os.system({script!r})")
    assert (changed, f"to {tmp_path}/elsewhere/best.pt" in printed) == (set(), True)
    assert "notes.txt" not in printed
