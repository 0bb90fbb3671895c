"""What passes between the run and its child processes: jobs one way, JSON events the other."""

import base64
import json
import os
import pickle
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import trainsweep
from trainsweep.errors import InputError
from trainsweep.hook.redirect import RepoCopy
from trainsweep.plan.settings import Flat
from trainsweep.plan.workloads import WorkloadRef
from trainsweep.process.tasks import Launch, Task
from trainsweep.result.readings import Readings

PEER_GONE = r"Connection (closed|reset) by peer|Broken pipe|remote process exited|NCCL error"
"""The error of a rank that did nothing wrong itself."""


@dataclass(frozen=True, kw_only=True)
class Ranks:
    """Where a distributed job's ranks run."""

    each_node: int = 1
    nodes: int = 1
    node: int = 0
    host: str = ""
    port: int = 0


def read_nodes(count: int, node: int | None, rendezvous: str | None) -> Ranks:
    if count == 1:
        if node or rendezvous:
            raise InputError("--node-rank and --rendezvous need --nodes 2 or more.")
        return Ranks()
    host, _, port = (rendezvous or "").rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 65530:
        raise InputError("--nodes needs --rendezvous HOST:PORT, where node 0 will listen.")
    node = int(os.environ.get("SLURM_NODEID", count)) if node is None else node
    if node >= count:
        raise InputError(f"--nodes {count} needs --node-rank, from 0 to {count - 1}.")
    return Ranks(nodes=count, node=node, host=host, port=int(port))


@dataclass(frozen=True, kw_only=True)
class Job:
    """A task, and what a child process needs to do it."""

    task: Task[Any]
    entry: str = "trainsweep.trial.entry:do"
    """The function that the child calls, with the job and a `Channel`."""
    device: str = "auto"
    workload: WorkloadRef | None = None
    launch: Launch | None = None
    """The command to run, in place of a workload."""
    settings: Flat = field(default_factory=dict)
    data: str | None = None
    seed: int = 0
    limit_memory: bool = False
    repo_copy: RepoCopy | None = None
    ranks: Ranks | None = None
    environment: dict[str, str] = field(default_factory=dict)

    def to_text(self) -> str:
        """The job as one line of text, for this release's own child processes."""
        return base64.b64encode(pickle.dumps(self)).decode()

    @classmethod
    def from_text(cls, text: str) -> "Job":
        return cast(Job, pickle.loads(base64.b64decode(text)))


@dataclass(frozen=True)
class Failure:
    """Why a job has no answer."""

    status: str
    """A case's status, or "invalid" for a mistake in the user's input."""
    reason: str
    readings: Readings = field(default_factory=dict)


class Channel:
    """A child's end of the pipe to the run."""

    def __init__(self, descriptor: int, *, leads: bool = True) -> None:
        """Ranks share one pipe. Only the one that `leads` marks the timing and reports it."""
        self.descriptor, self.leads = descriptor, leads
        self.last_progress = time.monotonic()
        self._next_beat = 0.0

    def send(self, event: str, **fields: Any) -> None:
        # The first newline ends whatever a killed process left half written.
        pending = memoryview(f"\n{json.dumps({'event': event, **fields})}\n".encode())
        while pending:
            pending = pending[os.write(self.descriptor, pending) :]

    def progress(self, *, setup: bool = False) -> None:
        """Restart the time limit: the longer one, if what comes next is set-up or compilation."""
        self.last_progress = time.monotonic()
        self.send("progress", setup=setup)

    def beat(self, *, setup: bool = False) -> None:
        """`progress`, but at most ten times a second, so that it can follow every step."""
        now = time.monotonic()
        if now >= self._next_beat:
            self._next_beat = now + 0.1
            self.progress(setup=setup)


def python_command(module: str, *arguments: str) -> list[str]:
    """Runs `module.main()` from this very copy of trainsweep, installed or not.

    The working directory comes last on the path: workloads can import from it, and a file in it
    cannot shadow a library.
    """
    home = str(Path(trainsweep.__file__).resolve().parents[1])
    code = (
        f"import os, sys; sys.path.insert(0, {home!r}); import trainsweep;"
        f" sys.path += [sys.path.pop(0), os.getcwd()]; import {module}; {module}.main()"
    )
    return [sys.executable, "-P", "-c", code, *arguments]
