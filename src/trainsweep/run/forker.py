"""Choosing for each job whether its script is forked from a parked copy, or starts afresh."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from trainsweep.errors import OUT_OF_BUDGET
from trainsweep.optimizations import BY_SETTING
from trainsweep.process.jobs import Failure, Job
from trainsweep.process.launcher import Launcher, TimeLimits
from trainsweep.process.tasks import DescribeCommand, Observed
from trainsweep.sensors.recorder import Recorder

_GRACE_SECONDS = 3.0  # for a keeper to end a trial itself, and so survive its deadline


class Forker:
    """Stands in for a `Launcher`. If it `forks`, a command's first run parks the copy."""

    def __init__(self, launcher: Launcher, forks: bool) -> None:
        self._afresh, self._keeper = launcher, Launcher("trainsweep.script.keeper")
        self._parks, self._is_paused = forks, False
        self._words: Sequence[str] | None = None
        """The command of which there is a copy."""

    @property
    def has_copy(self) -> bool:
        return self._words is not None

    def close(self) -> None:
        """End the copy. All later jobs start afresh."""
        self._words = None
        self._keeper.close()

    @contextlib.contextmanager
    def afresh(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def run(self, job: Job, limits: TimeLimits, recorder: Recorder | None = None) -> object:
        if (launch := job.launch) is None:
            return self._afresh.run(job, limits, recorder)
        if self._parks and isinstance(job.task, DescribeCommand):
            self._parks = False
            found = self._keeper.run(replace(job, launch=replace(launch, start="parking")), limits)
            if isinstance(found, Observed) and found.saved_seconds is not None:
                self._words = launch.words
                return found
            self.close()
            # It was told by NVML whether CUDA is available, which a broken driver makes untrue.
            doubted = isinstance(found, Failure) and re.search("driver|initializ", found.reason)
            return self._afresh.run(job, limits) if doubted else found
        launch = replace(launch, deadline=limits.deadline)
        job = replace(job, launch=launch)
        is_early = any(BY_SETTING[key].acts_early for key in launch.changes)
        if launch.words != self._words or is_early or self._is_paused:
            return self._afresh.run(job, limits, recorder)
        forked = replace(job, launch=replace(launch, start="forked"))
        later = replace(limits, deadline=limits.deadline + _GRACE_SECONDS)
        found = self._keeper.run(forked, later, recorder)
        if _may_be_the_forks_fault(found):
            found = self._afresh.run(job, limits, recorder)
            if not isinstance(found, Failure):
                self.close()
        return found


def _may_be_the_forks_fault(found: object) -> bool:
    if not isinstance(found, Failure):
        return False
    return found.status in ("failed", "timeout") and found.reason != OUT_OF_BUDGET
