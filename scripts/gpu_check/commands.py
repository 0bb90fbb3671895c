"""Runs a part's commands until its deadline, and logs their output without private names."""

import contextlib
import ctypes
import functools
import os
import platform
import pwd
import re
import select
import shlex
import signal
import site
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from gpu_check.state import ROOT, Failed, State
from trainsweep.result.privacy import scrub

GRACE_SECONDS = 3.0  # for a command to save its work, between SIGTERM and SIGKILL
OUT_OF_TIME = "its time ran out"
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Done:
    status: int | None
    """None if its time ran out."""
    output: str

    def failure(self) -> Failed:
        if self.status is None:
            return Failed(OUT_OF_TIME)
        last = (self.output.strip().splitlines() or ["no output"])[-1]
        return Failed(f"exit status {self.status}: {redact(last)[:200]}")


def seconds_left(state: State) -> float:
    return state.deadline - GRACE_SECONDS - time.monotonic()


def redact(text: str) -> str:
    """Without paths, the host's name or the user's. Paths into code keep their package."""
    for folder in (*site.getsitepackages(), ROOT):
        text = text.replace(f"{folder}/", "")
    text = scrub(text)
    for name, word in _private_names():
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", word, text)
    return text


def _private_names() -> list[tuple[str, str]]:
    users = {os.getenv("USER"), os.getenv("LOGNAME"), os.getenv("SUDO_USER"), Path.home().name}
    with contextlib.suppress(KeyError):  # a container's user may have no name
        users.add(pwd.getpwuid(os.getuid()).pw_name)
    hosts = platform.node(), platform.node().partition(".")[0]
    names = [*((host, "HOST") for host in hosts), *((user, "USER") for user in users)]
    return [(name, word) for name, word in names if name]


def log(state: State, text: str) -> None:
    with (state.folder / f"{state.part}.log").open("a", encoding="utf-8") as file:
        if state.rehearsal and not file.tell():
            file.write("A rehearsal on simulated GPUs: no speed or verdict below is a figure.\n")
        file.writelines(f"{redact(line)}\n" for line in text.splitlines())


def python(state: State, *arguments: object, cwd: Path = ROOT) -> str:
    """The output of this Python with these arguments. Raises `Failed` unless it succeeds."""
    done = attempt(state, *arguments, cwd=cwd)
    if done.status != 0:
        raise done.failure()
    return done.output


def attempt(state: State, *arguments: object, cwd: Path = ROOT) -> Done:
    """Run this Python, on simulated GPUs in a rehearsal. Its processes end with it."""
    command = [sys.executable, *map(str, arguments)]
    log(state, f"$ python {shlex.join(command[1:])}")
    if state.rehearsal and "SIMCARD_STATE" not in os.environ:
        command = [str(ROOT / "tests" / "simcard" / "simcard"), "--cards", "2", *command]
    paths = [str(ROOT / "src"), *filter(None, [os.getenv("PYTHONPATH")])]
    variables = {
        "PYTHONUNBUFFERED": "1",
        "PYTHONPATH": os.pathsep.join(paths),
        # So that a script's command, which best.toml holds, can name this Python without a path.
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]),
    }
    process = subprocess.Popen(
        command,
        cwd=cwd,
        env=os.environ | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
        # It must not keep the GPU if this process is killed.
        preexec_fn=functools.partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, signal.SIGTERM),
    )
    output = _Output(state, process)
    try:
        output.follow(state.deadline - GRACE_SECONDS)
        status = process.poll()
    finally:
        _stop(process, output)
    if status != 0:
        log(state, "Its time ran out." if status is None else f"Exit status {status}.")
    return Done(status, output.data.decode(errors="replace"))


class _Output:
    """Logs whole lines only, since a name that is cut in two would not be removed."""

    def __init__(self, state: State, process: "subprocess.Popen[bytes]") -> None:
        assert process.stdout
        self._state, self._process, self._pipe = state, process, process.stdout
        self.data, self._logged = bytearray(), 0

    def follow(self, deadline: float) -> None:
        """Until the process ends, and not the pipe, which a stray child may hold open."""
        while self._process.poll() is None and time.monotonic() < deadline:
            if select.select([self._pipe], [], [], 0.1)[0] and not self._read(2**12):
                time.sleep(0.01)

    def close(self) -> None:
        if select.select([self._pipe], [], [], 0)[0]:
            self._read(2**20)
        self._log(len(self.data))
        self._pipe.close()

    def _read(self, size: int) -> bool:
        self.data += (chunk := os.read(self._pipe.fileno(), size))
        self._log(self.data.rfind(b"\n") + 1)
        return bool(chunk)

    def _log(self, end: int) -> None:
        log(self._state, self.data[self._logged : end].decode(errors="replace"))
        self._logged = end


def _stop(process: "subprocess.Popen[bytes]", output: _Output) -> None:
    children = []  # trials have sessions of their own, which a signal to the group misses
    try:
        if process.poll() is None:
            children = psutil.Process(process.pid).children(recursive=True)
            process.terminate()
            output.follow(time.monotonic() + GRACE_SECONDS - 0.5)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        for child in children:
            with contextlib.suppress(psutil.Error):
                child.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # it may be stuck in the driver
            process.wait(0.5)
        output.close()
