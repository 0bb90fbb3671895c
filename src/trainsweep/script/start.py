"""Starting a command afresh, under the hook and in its sandbox, and ending all its processes."""

import contextlib
import ctypes
import fcntl
import functools
import os
import re
import signal
import struct
import subprocess
import termios
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import psutil

from trainsweep.hook.link import HookConfig, Link
from trainsweep.plan.scratch import SCRATCH_VARIABLE
from trainsweep.process.jobs import Job
from trainsweep.process.tasks import Launch
from trainsweep.script import outside
from trainsweep.script.endings import Stopped
from trainsweep.script.sandbox import Sandbox
from trainsweep.sensors.containers import available_memory

_SUBREAPER, _TERMINAL_SIZE = 36, (40, 120)
# Once the others are gone, these remove their semaphores and shared memory, and end.
_TIDIERS, _TIDYING_SECONDS = re.compile(r"multiprocessing.resource_tracker|torch_shm_manager"), 3.0


class Start:
    """One start of a command. Errors are raised as `Stopped`."""

    saved_seconds: float | None = None
    """What a fork spares the current run. None where that began afresh."""

    def __init__(self, job: Job, launch: Launch) -> None:
        self._launch, self._repo = launch, job.repo_copy
        self.sandbox = Sandbox(launch, Path(job.environment[SCRATCH_VARIABLE]), job.repo_copy)
        self.link = Link.create(self.sandbox.home / "link")
        self.output = self.sandbox.home / "output"
        self.variables = dict(launch.variables)

    def begin(self, config: HookConfig) -> None:
        self.configure(config)
        ctypes.CDLL(None).prctl(_SUBREAPER, 1)  # so that no process can leave the tree
        box, (first, *rest) = self.sandbox, self._launch.words
        environment = self.link.environment(box.environment() | self.variables)
        try:
            with self.output.open("ab") as output:
                start = functools.partial(
                    subprocess.Popen,
                    [first, *map(box.inward, rest)],
                    env=environment | {"PYTHONUNBUFFERED": "1"},
                    stdin=_terminal(),
                    stdout=output,
                    stderr=output,
                    process_group=0,
                    preexec_fn=box.enter,
                )
                self._process = outside.start_judged(start, box.limits, self.link, box.temporary)
        except OSError as error:
            self.close()
            raise Stopped("invalid", f"cannot run {first}: {error.strerror}.") from None

    def configure(self, config: HookConfig) -> None:
        box, repo = self.sandbox, self._repo
        self.link.configure(
            replace(
                config,
                options={"free_bytes": available_memory(), **config.options},
                limits=asdict(box.limits) if box.limits else None,
                mirror=str(box.mirror) if box.mirror else None,
                cache=None if repo else str(box.cache),  # the sides may read differently
                redirect=[repo.repository, str(box.top)] if repo and box.limits else None,
            )
        )

    def note(self, event: dict[str, Any]) -> None:
        """Hear an event from the hook."""

    def extra_bytes(self) -> int:
        """The memory below this process that a fresh start would not hold."""
        return 0

    def status(self) -> int | None:
        """The exit status, or None while it runs."""
        return self._process.poll()

    def waits_for_input(self) -> bool:
        """In the background of its terminal, a read from it stops the command."""
        kinds = os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT
        state = os.waitid(os.P_PID, self._process.pid, kinds)
        return state is not None and state.si_code == os.CLD_STOPPED

    def end(self) -> None:
        """End the current run."""
        self.close()

    def close(self) -> None:
        self.end_processes()
        self.link.close()
        self.sandbox.remove()

    def end_processes(self, but: int | None = None) -> None:
        killed, deadline = set(), time.monotonic() + _TIDYING_SECONDS
        while children := [c for c in psutil.Process().children(recursive=True) if c.pid != but]:
            for child in children:
                with contextlib.suppress(psutil.Error):
                    is_tidier = _TIDIERS.search(" ".join(child.cmdline()))
                    if time.monotonic() > deadline or not is_tidier:
                        child.kill()
                        killed.add(child.pid)
            time.sleep(0.01)
            with contextlib.suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
        self.sandbox.remove_shared_by(killed)


def _terminal() -> int:
    """A terminal for the command's input. Scripts ask for its size, and nobody types into it."""
    signal.signal(signal.SIGHUP, lambda *_: None)
    try:
        _, terminal = os.openpty()
    except OSError:
        return subprocess.DEVNULL
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", *_TERMINAL_SIZE, 0, 0))
    with contextlib.suppress(OSError):
        os.close(os.open(os.ttyname(terminal), os.O_RDWR))  # which makes it this session's
    return terminal
