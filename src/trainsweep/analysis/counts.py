"""Changes in what a step does. These counts have no noise, so one trial a side shows them."""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median

from trainsweep.plan.thresholds import COUNT_THRESHOLDS
from trainsweep.result.records import CaseResult


@dataclass(frozen=True)
class CountChange:
    before: float
    after: float
    threshold: float | None
    """None unless the scenario sets one."""

    @property
    def fails(self) -> bool:
        return self.threshold is not None and self.after > self.before * (
            1 + self.threshold + 1e-12
        )


def count_changes(
    before: CaseResult, after: CaseResult, limits: Mapping[str, float]
) -> dict[str, CountChange]:
    """Where batches differ in shape a count varies too, and then the sides must not overlap."""
    found = {}
    for key, name in COUNT_THRESHOLDS.items():
        old, new = ([n for n in case.each(name) if n is not None] for case in (before, after))
        if old and new and (min(new) > max(old) or max(new) < min(old)):
            found[name] = CountChange(median(old), median(new), limits.get(key))
    return found
