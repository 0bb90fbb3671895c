"""Asking a child process for the machine's limits."""

from collections.abc import Sequence
from typing import Any

from trainsweep.plan.cases import Case
from trainsweep.process.jobs import Failure, Job
from trainsweep.process.launcher import Launcher, TimeLimits
from trainsweep.process.tasks import MeasuredLimits, MeasureLimits

_LONGEST_SECONDS = 90


def measure_limits(
    launcher: Launcher, device: str, task: MeasureLimits
) -> dict[str, Any] | Failure:
    found = launcher.run(
        Job(task=task, device=device), TimeLimits(_LONGEST_SECONDS, _LONGEST_SECONDS)
    )
    return found.limits if isinstance(found, MeasuredLimits) else found  # type: ignore[return-value]


def precisions_of(cases: Sequence[Case]) -> list[str]:
    used = {case.settings.amp for case in cases}
    return sorted((used - {"off"}) | ({"fp32", "tf32"} if "off" in used else set()))
