"""A process that trains a workload until it is ended, for the hook to profile as any command."""

import itertools
import sys
from collections.abc import Iterator
from typing import Any

import torch  # noqa: F401 - this starts the hook, which must come before its modules

from trainsweep.against import redirect
from trainsweep.hook import patches, phases
from trainsweep.process.failures import explain
from trainsweep.process.jobs import Job
from trainsweep.training.loop import Loop
from trainsweep.training.order import Pass
from trainsweep.trial.setup import loop_for

_END = object()


def main() -> None:
    job = Job.from_text(sys.argv[1])
    assert job.workload is not None
    sys.argv = [job.workload.file]
    try:
        patches.observer.driven = True  # a CUDA graph's replay calls no optimizer
        _train(loop_for(redirect.enter(job) if job.repo_copy else job))
    except Exception as error:
        sys.exit(explain(error).reason)


def _train(loop: Loop) -> None:
    seen, updates = patches.observer, 0
    for epoch in itertools.count():
        batches = loop.batches(Pass(epoch))
        while (batch := next_batch(batches)) is not _END:
            loop.step(batch)
            seen.phases.switch(phases.OTHER)
            if loop.updates > updates:
                updates, seen.samples = loop.updates, loop.samples
                seen.end_step()


def next_batch(batches: Iterator[Any]) -> Any:
    """A profile reads the phase from this name."""
    clock = patches.observer.phases
    before = clock.switch(phases.DATA)
    try:
        return next(batches, _END)
    finally:
        clock.switch(before)
