"""Samples of a running command's Python stacks, those of its workers too."""

import contextlib
import json
import re
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from trainsweep.hook import sampler

_SAMPLES_PER_SECOND = 125


class Frame(NamedTuple):
    file: str
    line: int
    function: str


@dataclass(frozen=True)
class StackSample:
    pid: int
    thread: str | None
    """None where only the thread that matters was sampled."""
    stack: tuple[Frame, ...]
    """The outermost frame first."""
    seconds: float


class CannotSample(Exception):
    """py-spy is missing, may not read the process, or does not know its Python."""


class PySpy:
    name = "py-spy"

    def __init__(self, pid: int, folder: Path) -> None:
        program = shutil.which("py-spy", path=Path(sys.executable).parent) or shutil.which("py-spy")
        if program is None:
            raise CannotSample
        self._pid, self._file = pid, folder / "stacks.json"
        self._process = subprocess.Popen(
            [
                *(program, "record", f"--pid={pid}", f"--rate={_SAMPLES_PER_SECOND}"),
                *("--subprocesses", "--idle", "--nonblocking", "--threads", "--full-filenames"),
                *("--format=speedscope", f"--output={self._file}"),
            ],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )

    def require_running(self) -> None:
        if self._process.poll():
            raise CannotSample

    def stop(self) -> list[StackSample]:
        self._process.send_signal(signal.SIGINT)
        try:
            self._process.wait(10)
            document = json.loads(self._file.read_text())
        except (subprocess.TimeoutExpired, OSError, ValueError):
            raise CannotSample from None
        frames = [  # newer releases give a method's name after its class's
            Frame(frame["file"], frame["line"] or 0, frame["name"].rpartition(".")[2])
            for frame in document["shared"]["frames"]
        ]
        samples = []
        for thread in document["profiles"]:
            named = re.match(r'(?:Process (\d+) )?Thread \S+ "(.*)"', thread["name"])
            pid, name = (int(named[1] or self._pid), named[2]) if named else (self._pid, "")
            stacks = (
                tuple(frames[n] for n in stack if frames[n].file) for stack in thread["samples"]
            )
            samples += [StackSample(pid, name, stack, 1 / _SAMPLES_PER_SECOND) for stack in stacks]
        if not any(sample.pid == self._pid for sample in samples):
            raise CannotSample
        return samples


class OwnSampler:
    """Reads what the hook's thread has written, in each process."""

    name = "a thread in each process"

    def __init__(self, pid: int, folder: Path) -> None:
        self._folder, self._began = folder, time.monotonic()

    def require_running(self) -> None:
        pass

    def stop(self) -> list[StackSample]:
        samples = []
        for file in self._folder.glob(sampler.FILES):
            pid = int(file.name.rpartition("-")[2])
            for line in file.read_text().splitlines():
                with contextlib.suppress(ValueError):  # the last may be half written
                    samples += [
                        StackSample(pid, None, tuple(map(Frame._make, stack)), seconds)
                        for moment, seconds, stack in json.loads(line)
                        if moment - seconds >= self._began
                    ]
        return samples
