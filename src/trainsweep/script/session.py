"""One run of a command under the hook, in its sandbox, until it has shown enough."""

import contextlib
import ctypes
import fcntl
import functools
import os
import re
import select
import signal
import struct
import subprocess
import termios
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

import psutil

from trainsweep.hook.link import HookConfig, Link, Tick, rank
from trainsweep.plan.scratch import SCRATCH_VARIABLE
from trainsweep.process.jobs import Channel, Job
from trainsweep.process.tasks import Launch
from trainsweep.script import endings, outside
from trainsweep.script.endings import Stopped
from trainsweep.script.sandbox import Sandbox
from trainsweep.sensors.containers import available_memory
from trainsweep.sensors.processes import ProcessTree

_SUBREAPER, _TERMINAL_SIZE = 36, (40, 120)
_POLL_SECONDS = 0.2
_KEPT_OUTPUT_BYTES = 16_384
# Once the others are gone, these remove their semaphores and shared memory, and end.
_TIDIERS, _TIDYING_SECONDS = re.compile(r"multiprocessing.resource_tracker|torch_shm_manager"), 3.0
_IDLE_CORES = 0.02
_FIRST_STEP_SECONDS = 900.0  # from the first forward pass, which may compile


class Session:
    """Starts the command, and ends it with all its processes. Errors are raised as `Stopped`."""

    def __init__(self, job: Job, launch: Launch, config: HookConfig, channel: Channel) -> None:
        self._launch, self._channel, self.repo = launch, channel, job.repo_copy
        scratch = Path(job.environment[SCRATCH_VARIABLE])
        self.sandbox = box = Sandbox(launch, scratch, job.repo_copy)
        if compiled := job.environment.get("TORCHINDUCTOR_CACHE_DIR"):
            box.allow(Path(compiled))
        config = replace(
            config,
            options={"free_bytes": available_memory(), **config.options},
            limits=asdict(box.limits) if box.limits else None,
            mirror=str(box.mirror) if box.mirror else None,
            cache=None if job.repo_copy else str(box.cache),  # the sides may read differently
            redirect=[self.repo.repository, str(box.top)]
            if self.repo and launch.confined
            else None,
        )
        self.link = Link.create(box.home / "link", config)
        self._output = box.home / "output"
        self.ticks: list[Tick] = []
        """Those of the process that leads the training."""
        self.facts: dict[str, Any] | None = None
        self.answer: dict[str, Any] | None = None
        self.blocked = endings.Blocked(is_offline=not launch.allow_network and launch.confined)
        self.leader: int | None = None
        self.trainers: set[int] = set()
        self.steps = 0
        self.free_from: int | None = None
        """The step after which a profile's look at the lines no longer slows it."""
        self._seen: set[str] = set()
        self.began = self._heard = self._busy = time.monotonic()
        self._activity = 0.0, 0, self.began

    def __enter__(self) -> Self:
        ctypes.CDLL(None).prctl(_SUBREAPER, 1)  # so that no process can leave the tree
        first, *rest = self._launch.words
        environment = self.link.environment(
            self.sandbox.environment() | dict(self._launch.variables)
        )
        try:
            with self._output.open("ab") as output:
                start = functools.partial(
                    subprocess.Popen,
                    [first, *map(self.sandbox.inward, rest)],
                    env=environment | {"PYTHONUNBUFFERED": "1"},
                    stdin=_terminal(),
                    stdout=output,
                    stderr=output,
                    process_group=0,
                    preexec_fn=self.sandbox.enter,
                )
                box = self.sandbox
                self._process = outside.start_judged(start, box.limits, self.link, box.temporary)
        except OSError as error:
            self.__exit__()
            raise Stopped("invalid", f"cannot run {first}: {error.strerror}.") from None
        self.tree = ProcessTree(os.getpid())
        return self

    def __exit__(self, *_: object) -> None:
        killed, deadline = [], time.monotonic() + _TIDYING_SECONDS
        while children := psutil.Process().children(recursive=True):
            for child in children:
                with contextlib.suppress(psutil.Error):
                    if time.monotonic() > deadline or not _TIDIERS.search(
                        " ".join(child.cmdline())
                    ):
                        child.kill()
                        killed.append(child.pid)
            time.sleep(0.01)
            with contextlib.suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
        self.link.close()
        self.sandbox.remove(list(set(killed)))

    def follow(self) -> Iterator[bool]:
        """Yield now and then whether new ticks have come, until the command ends by itself."""
        while True:
            select.select([self.link], [], [], _POLL_SECONDS)
            ended, count = self._process.poll() is not None, len(self.ticks)
            for event in self.link.receive():
                self._note(event)
            self._channel.beat(setup=True)
            yield len(self.ticks) != count
            if ended and self._process.returncode:
                raise endings.failed(self._process.returncode, self.output(), self.blocked)
            if ended:
                return
            try:
                self._require_progress()
            except Stopped as stop:  # it may be trying again and again
                raise Stopped(stop.status, " ".join([*self.blocked.notes(), stop.reason])) from None

    def finish(self) -> dict[str, Any]:
        """Ask the hook for its closing readings."""
        self.link.ask_to_finish()
        for _ in () if self.answer else self.follow():
            if self.answer:
                break
        if self.answer is None:
            raise self.too_soon()
        _require_applied(self.answer)
        return self.answer

    def too_soon(self) -> Stopped:
        return endings.ended(self._seen, self.steps, self.output(), self.blocked)

    def output(self) -> str:
        with self._output.open("rb") as file:
            file.seek(max(self._output.stat().st_size - _KEPT_OUTPUT_BYTES, 0))
            text = self.sandbox.outward(file.read().decode(errors="replace"))
        return _without_secrets(text, self._launch.words)

    def _note(self, event: dict[str, Any]) -> None:
        name, pid = event["event"], event["pid"]
        if name == "progress" or (name == "training" and name not in self._seen):
            self._heard = time.monotonic()
        self._seen.add(name)
        if name in ("ticks", "settled") and event["rank"] == rank():
            if (
                self.leader is not None
                and pid != self.leader
                and not psutil.pid_exists(self.leader)
            ):
                self.leader, self.ticks, self.facts, self.answer = None, [], None, None
                self.trainers.clear()
            self.leader = self.leader or pid
        if name == "blocked":
            self.blocked.paths[self.sandbox.outward(event["path"])] = None
        elif name == "unreached":
            self.blocked.addresses[event["address"]] = None
        elif name == "fault":
            raise Stopped("failed", f"trainsweep's hook failed in this script: {event['reason']}")
        elif name == "overflow":
            raise endings.overflowed()
        elif name == "progress":
            self.steps = max(self.steps, event["steps"])
        elif name == "ticks":
            self.trainers.add(pid)
            if pid == self.leader:
                self.ticks += [Tick(*tick) for tick in event["ticks"]]
                self.steps = max(self.steps, self.ticks[-1].steps)
        elif name == "settled" and pid == self.leader:
            _require_applied(event)
            self.facts = event
        elif name == "free" and pid == self.leader:
            self.free_from = event["steps"]
        elif name == "finished" and pid == self.leader:
            self.answer = event

    def _require_progress(self) -> None:
        now, launch = time.monotonic(), self._launch
        # In the background of its terminal, a read from it stops the command.
        state = os.waitid(
            os.P_PID, self._process.pid, os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT
        )
        if state and state.si_code == os.CLD_STOPPED:
            raise endings.waits_for_input(self.output())
        if self.steps or "training" in self._seen:
            limit = (
                launch.timeout if self.steps > 1 else max(launch.setup_timeout, _FIRST_STEP_SECONDS)
            )
            if now - self._heard > limit:
                raise endings.stuck(self.steps, limit, self.output())
            if self.steps:
                return
        if now - self._activity[2] > 1:
            before, self._activity = (
                self._activity,
                (self._command_seconds(), self._output.stat().st_size, now),
            )
            if (
                self._activity[0] - before[0] > _IDLE_CORES * (now - before[2])
                or self._activity[1] > before[1]
            ):
                self._busy = now
        idle = now - self._busy > max(launch.setup_timeout / 4, 2)
        if idle or ("training" not in self._seen and now - self.began > launch.setup_timeout):
            raise endings.never_began(self._seen, now - self.began, idle, self.output())

    def _command_seconds(self) -> float:
        return self.tree.cpu_seconds() - time.process_time()


def _require_applied(event: Mapping[str, Any]) -> None:
    if event["unapplied"]:
        raise Stopped("skipped", next(iter(event["unapplied"].values())))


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


def _without_secrets(text: str, words: Sequence[str]) -> str:
    """The text without the values of the command's keys and tokens, since results get shared."""
    pattern = r"(?i)(?:key|token|secret|password)[\0=]([^\0]{4,})"
    for secret in re.findall(pattern, "\0".join(words)):
        text = text.replace(secret, "***")
    return text
