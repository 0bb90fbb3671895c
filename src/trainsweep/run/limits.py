"""Asking a child process for the machine's limits."""

import sys
from collections.abc import Sequence
from typing import Any

from trainsweep.plan.cases import Case
from trainsweep.process.jobs import Failure, Job
from trainsweep.process.launcher import Launcher, TimeLimits
from trainsweep.process.tasks import MeasuredLimits, MeasureLimits
from trainsweep.result.privacy import scrub
from trainsweep.run.runner import Runner
from trainsweep.textfile import warn

_LONGEST_SECONDS = 90


def measure_limits(
    launcher: Launcher, device: str, task: MeasureLimits
) -> dict[str, Any] | Failure:
    found = launcher.run(
        Job(task=task, device=device), TimeLimits(_LONGEST_SECONDS, _LONGEST_SECONDS)
    )
    return found.limits if isinstance(found, MeasuredLimits) else found  # type: ignore[return-value]


def limits_for(runner: Runner, cases: Sequence[Case]) -> dict[str, Any] | None:
    """All of them for a suite, and otherwise the matmul rates in the cases' precisions."""
    plan = runner.plan
    used = {case.settings.amp for case in cases if not plan.skip_reason(case)}
    precisions = sorted((used - {"off"}) | ({"fp32", "tf32"} if "off" in used else set()))
    if is_whole := bool(plan.scenario.suite):
        print("Measuring the machine's limits.", file=sys.stderr)
    # A command sees only the GPU that was asked for, under another number.
    device = plan.request.device if ":" in plan.request.device else plan.machine["device"]
    task = MeasureLimits(precisions=precisions, is_whole=is_whole)
    found = measure_limits(runner.launcher, device, task) if used else None
    if isinstance(found, Failure):
        warn([f"The machine's limits could not be measured. {scrub(found.reason)}"])
        return None
    return found
