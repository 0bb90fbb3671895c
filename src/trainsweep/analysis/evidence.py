"""What the gate may take as evidence for a case: its undisturbed trials, or its files' medians."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from trainsweep.analysis.verdict import FIRST_REPEATS, Sides
from trainsweep.result.records import CaseResult

# Each gated reading, and the key of its threshold.
GATED = {
    "seconds": "threshold",
    "peak_memory_bytes": "memory_threshold",
    "cpu_seconds_per_sample": "cpu_threshold",
}
SIDES = ("baseline", "candidate")


@dataclass(frozen=True)
class Evidence:
    readings: Mapping[str, Sides]
    """The values of each reading that both sides have."""
    disturbed: bool = False
    """Whether others moved these values, so that they prove nothing."""
    remark: str = ""
    """What disturbed the case, if anything did."""


def values_of(case: CaseResult, name: str, skip: Sequence[bool] = ()) -> tuple[float, ...]:
    """A reading's value in each trial that has it, apart from the trials to `skip`."""
    if case.seconds is None:
        return ()
    each = (case.trials or [case.seconds]) if name == "seconds" else case.each(name)
    if any(skip):
        each = [value for value, skipped in zip(each, skip, strict=False) if not skipped]
    return tuple(value for value in each if value and value > 0)


def stored_evidence(
    before: Sequence[CaseResult], after: Sequence[CaseResult], *, by_file: bool
) -> Evidence:
    """Gather a case's evidence from the files of each side. One disturbed file spoils it."""

    def values(cases: Sequence[CaseResult], name: str) -> tuple[float, ...]:
        each = [found for case in cases if (found := values_of(case, name))]
        return tuple(map(median, each)) if by_file else sum(each, ())

    readings = {name: (values(before, name), values(after, name)) for name in GATED}
    causes = [
        f"The {side} was disturbed: {disturbed.disturbance}."
        for side, cases in zip(SIDES, (before, after), strict=True)
        if (disturbed := next((case for case in cases if case.disturbed), None))
    ]
    remark = " ".join([*causes, "Measure it again on an idle machine."]) if causes else ""
    return Evidence(_on_both_sides(readings), bool(causes), remark)


def interleaved_evidence(before: CaseResult, after: CaseResult) -> Evidence:
    """Gather the pairs of trials in which neither was disturbed. With too few, all are shown."""
    spoilt = disturbed_pairs(before, after)
    too_few = any(spoilt) and spoilt.count(False) < FIRST_REPEATS
    skip = () if too_few else spoilt
    readings = {n: (values_of(before, n, skip), values_of(after, n, skip)) for n in GATED}
    remark = ""
    if any(spoilt):
        cause = (after if after.disturbed else before).disturbance
        count = f"{sum(spoilt)} of its {len(spoilt)} pairs of trials"
        remark = f"Left out as disturbed: {count} ({cause})."
    if too_few:
        remark += " The gate could not tell from the rest. Run it again on an idle machine."
    return Evidence(_on_both_sides(readings), too_few, remark)


def disturbed_pairs(before: CaseResult, after: CaseResult) -> list[bool]:
    return list(map(any, zip(before.disturbed_trials, after.disturbed_trials, strict=False)))


def _on_both_sides(readings: Mapping[str, Sides]) -> dict[str, Sides]:
    return {name: sides for name, sides in readings.items() if all(sides)}
