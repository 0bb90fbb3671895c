"""Runs jobs in child processes, and survives whatever they do."""

import contextlib
import json
import math
import os
import re
import select
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from trainsweep.errors import OUT_OF_BUDGET
from trainsweep.process.jobs import Failure, Job, python_command
from trainsweep.sensors.machine import out_of_memory_kills
from trainsweep.sensors.poller import POLL_SECONDS
from trainsweep.sensors.processes import ProcessTree
from trainsweep.sensors.recorder import Recorder

_KEPT_OUTPUT_BYTES = 16_384
_OUT_OF_MAIN_MEMORY = Failure("out_of_memory", "Out of main memory.")


@dataclass(frozen=True)
class TimeLimits:
    timeout: float = 300.0
    setup_timeout: float = 900.0
    deadline: float = math.inf
    """On the monotonic clock: when a job that still runs is ended."""
    on_tick: Callable[[], None] | None = None
    """Called a few times a second. It may raise, to end the job."""


class Launcher:
    """Owns one fork server at a time, started when a job needs it."""

    def __init__(self, server: str = "trainsweep.process.fork_server") -> None:
        self._module = server
        self._server: subprocess.Popen[bytes] | None = None
        self._events = -1
        self._unread = self._output = b""

    def run(self, job: Job, limits: TimeLimits, recorder: Recorder | None = None) -> object:
        """The answer to the job's task, or a `Failure`."""
        try:
            return self._supervise(job, limits, recorder)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """End the fork server, and with it any child. The next job starts a new one."""
        server, self._server = self._server, None
        if server is None:
            return
        ProcessTree(server.pid).kill()
        with contextlib.suppress(OSError), server:  # closes its pipes, and waits for it
            os.close(self._events)

    def _supervise(self, job: Job, limits: TimeLimits, recorder: Recorder | None) -> object:
        self._submit(job)
        stalls: dict[int, str | None] = {}
        memory_kills = out_of_memory_kills()
        tree, outcome, fallback = None, None, None
        setup, beat, next_poll = True, time.monotonic(), float("inf")
        while True:
            for event in self._receive(min(next_poll - time.monotonic(), POLL_SECONDS)):
                beat = beat if event["event"] == "stalled" else time.monotonic()
                match event.pop("event"):
                    case "started":
                        tree = ProcessTree(event["pid"])
                    case "progress":
                        setup = event["setup"]
                    case "mark" if recorder and tree:
                        recorder.mark(event["number"], tree)
                        next_poll = beat if event["number"] == 0 else next_poll
                    case "stalled":
                        stalls[event["rank"]] = event["place"]
                    case "fallback":
                        fallback = job.task.answer(**event)
                    case "answer":
                        outcome = outcome or job.task.answer(**event)
                    case "failure":
                        outcome = outcome or Failure(**event)
                    case "done":  # by a server that does its jobs itself
                        return outcome
                    case "exited":
                        if tree:
                            tree.kill()
                        killed = event["code"] == -signal.SIGKILL
                        if killed and out_of_memory_kills() > memory_kills:
                            outcome = outcome or _OUT_OF_MAIN_MEMORY
                        outcome = outcome or self._crash(event["code"])
                        return fallback if fallback and isinstance(outcome, Failure) else outcome
            now = time.monotonic()
            if recorder and tree and now >= next_poll:
                recorder.poll(tree)
                next_poll = now + POLL_SECONDS
            patience = limits.setup_timeout if setup else limits.timeout
            if now > min(beat + patience, limits.deadline):
                outcome = outcome or _timed_out(limits, setup, stalls)
                if tree is None:
                    self.close()
                    return outcome
                tree.kill()
            if limits.on_tick:
                limits.on_tick()

    def _submit(self, job: Job) -> None:
        if self._server is None:
            self._events, childs_end = os.pipe()
            self._server = subprocess.Popen(
                python_command(self._module, str(childs_end)),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                bufsize=0,
                pass_fds=[childs_end],
                start_new_session=True,  # Ctrl-C is for the run to handle
            )
            os.close(childs_end)
        self._unread = self._output = b""
        assert self._server.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # then _receive reports the fork server's end
            self._server.stdin.write(job.to_text().encode() + b"\n")

    def _receive(self, seconds: float) -> Iterator[dict[str, Any]]:
        """The events that arrive within that time. Of the child's output, only the end is kept."""
        assert self._server is not None
        assert self._server.stdout is not None
        output = self._server.stdout.fileno()
        ready = select.select([self._events, output], [], [], max(seconds, 0))[0]
        printed = os.read(output, 65_536) if output in ready else b""
        self._output = (self._output + printed)[-_KEPT_OUTPUT_BYTES:]
        if self._events in ready:
            *lines, self._unread = (self._unread + os.read(self._events, 65_536)).split(b"\n")
            for line in filter(None, lines):
                with contextlib.suppress(ValueError):
                    yield json.loads(line)
        if not printed and (code := self._server.poll()) is not None:
            self.close()
            yield {"event": "exited", "code": code}

    def _crash(self, code: int) -> Failure:
        output = self._output.decode(errors="replace")
        if code == -signal.SIGKILL:
            cause = (
                "The process was killed (SIGKILL), most often for lack of main memory."
                " Try fewer workers or a smaller batch."
            )
        elif code < 0:
            place = re.search(r'Current thread.*\n\s*File "([^"]+)", line (\d+)', output)
            where = f" at {place[1]}:{place[2]}" if place else ""
            cause = (
                f"The process crashed: {signal.strsignal(-code)}{where}."
                " Look for a fault in a native extension."
            )
            output = output.partition("Fatal Python error")[0]
        else:
            cause = f"The process exited with status {code} before it had finished."
        last = output.strip().rpartition("\n")[2][-300:]
        return Failure("failed", f"{cause} Its last output: {last}" if last else cause)


def _timed_out(limits: TimeLimits, setup: bool, stalls: Mapping[int, str | None]) -> Failure:
    if time.monotonic() > limits.deadline:
        return Failure("timeout", OUT_OF_BUDGET)
    key, seconds = ("setup_timeout", limits.setup_timeout) if setup else ("timeout", limits.timeout)
    stuck = [f"Rank {rank} is stuck at {line}. " for rank, line in sorted(stalls.items()) if line]
    return Failure(
        "timeout",
        f"{''.join(stuck[:3])}No progress for {seconds:g} s"
        f" during {'set-up' if setup else 'training'}."
        f" If it is slow and not stuck, raise `{key}` in the scenario.",
    )
