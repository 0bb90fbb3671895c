"""What a case is checked against, and the readings that a check gives it."""

from dataclasses import replace

from trainsweep.plan.cases import Case
from trainsweep.plan.settings import to_flat
from trainsweep.process.jobs import Failure
from trainsweep.process.tasks import Check, Checked
from trainsweep.result.privacy import scrub
from trainsweep.result.readings import Readings

_READS = 4  # of each sample, on each side
_SECONDS_FOR_READING = 1.0
_SAMPLES = 16, 64


def check_for(
    case: Case, baseline: Case, batch_size: int, seconds_per_sample: float
) -> Check | None:
    """The task that checks the case, or None where there is nothing to compare it with.

    A case with another effective batch or other `args` is compared with the baseline's settings
    at that batch and those `args`.
    """
    own = replace(case.settings, batch_size=batch_size)
    wanted = replace(baseline.settings, args=own.args)
    effective = batch_size * own.accumulation_steps
    if wanted.batch_size == "max" or wanted.batch_size * wanted.accumulation_steps != effective:
        wanted = replace(wanted, batch_size=batch_size, accumulation_steps=own.accumulation_steps)
    if own == wanted or own.reuse_batch or wanted.reuse_batch:
        return None
    affordable = int(_SECONDS_FOR_READING / _READS / seconds_per_sample)
    return Check(to_flat(wanted), min(max(affordable, _SAMPLES[0]), _SAMPLES[1]))


def readings_of(found: Checked | Failure) -> Readings:
    if isinstance(found, Failure):
        return {"checked": None, "check": scrub(found.reason)}
    return {"checked": found.agrees, "check": found.text}
