"""Machines against each other: their best cases on equal terms, and where a gap comes from."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from trainsweep.analysis.diagnosis import bottleneck_of
from trainsweep.analysis.facts import differing_run_facts
from trainsweep.analysis.ranking import (
    Training,
    baseline_settings,
    differences,
    ratio_of,
    title_of,
    training_of,
)
from trainsweep.analysis.statistics import Ratio, speedup
from trainsweep.errors import InputError, choices_hint
from trainsweep.plan.axes import checked, number
from trainsweep.result.records import CaseResult, Result

_OTHER_TRAININGS = 2
_WIDE_GAP = math.log(1.15)
_Counted = tuple[str, str | None]
"""A workload with its arguments, and the unit of its rate."""


@dataclass(frozen=True)
class BestCase:
    machine: Result
    case: CaseResult
    words: str
    ratio: Ratio
    """Its speed relative to the fastest machine's best case."""
    caveats: list[str]
    """Why that ratio may not be the machines' doing."""


@dataclass(frozen=True)
class MachineComparison:
    """Each machine's best case for one workload, at one precision and effective batch."""

    workload: str
    unit: str
    training: Training
    best_cases: list[BestCase]
    """Fastest first."""
    absent: list[tuple[Result, str]]
    """The machines that take no part, each with the reason."""

    @property
    def title(self) -> str:
        return f"{self.workload}, {self.training}"


@dataclass(frozen=True)
class Cost:
    best: BestCase
    per_hour: float
    per_million: float
    ratio: Ratio
    """What it trains for the money, relative to the cheapest machine."""


def compare_machines(machines: Sequence[Result]) -> list[MachineComparison]:
    """Compare at the baseline's precision and batch, then at the fastest others that all share."""
    best: dict[_Counted, dict[Training, dict[int, CaseResult]]] = {}
    usual: dict[_Counted, Training] = {}
    for index, machine in enumerate(machines):
        for case in machine.cases:
            if case.seconds and case.trials and (training := training_of(case)):
                key = title_of(case), case.unit
                holders = best.setdefault(key, {}).setdefault(training, {})
                if case.seconds < (holders.setdefault(index, case).seconds or 0):
                    holders[index] = case
                if machine.baseline_of(case) is case:
                    usual.setdefault(key, training)
    found = []
    for key, by_training in best.items():
        most = max(map(len, by_training.values()))
        shared = [t for t in by_training if len(by_training[t]) == most and t != usual.get(key)]
        shared.sort(key=lambda t: min(case.seconds or 0 for case in by_training[t].values()))
        for training in [*([usual[key]] if key in usual else []), *shared[:_OTHER_TRAININGS]]:
            found.append(_compare(training, by_training[training], machines))
    return found


def _compare(
    training: Training, cases: Mapping[int, CaseResult], machines: Sequence[Result]
) -> MachineComparison:
    ordered = sorted(cases.items(), key=lambda item: item[1].seconds or 0)
    leader, best = machines[ordered[0][0]], ordered[0][1]
    baseline = baseline_settings(
        next(m for m in machines if best.workload in m.baselines or m is leader), best
    )
    best_cases = [
        BestCase(
            machines[index],
            case,
            differences(case.settings, baseline) or "baseline",
            ratio_of(case, best),
            [] if case is best else _caveats(leader, best, machines[index], case),
        )
        for index, case in ordered
    ]
    absent = [
        (machine, _why_absent(machine, best))
        for index, machine in enumerate(machines)
        if index not in cases and not machine.foreign
    ]
    return MachineComparison(title_of(best), str(best.unit), training, best_cases, absent)


def _why_absent(machine: Result, best: CaseResult) -> str:
    units = [c.unit for c in machine.cases if c.seconds and title_of(c) == title_of(best)]
    return f"counts {units[0]}s" if units and best.unit not in units else "none measured"


def _caveats(leader: Result, best: CaseResult, machine: Result, case: CaseResult) -> list[str]:
    found = [f"their {what} differs" for what in _unlike(leader, machine, best)]
    if not any(own.id == best.id and own.status != "not_run" for own in machine.cases):
        found.append(f"{machine.name} did not try {leader.name}'s best case")
    for side, own in ((leader, best), (machine, case)):
        if own.disturbed:
            found.append(f"{side.name} was disturbed ({own.disturbance})")
    return found


def _unlike(first: Result, second: Result, case: CaseResult) -> list[str]:
    differing = differing_run_facts([first, second])
    keys = {"data": f"data of {case.workload}", "commit": "commit"}
    if "commit" not in differing:
        keys["workload's code"] = f"code of {case.workload}"
    return [name for name, key in keys.items() if key in differing and all(differing[key])]


def host_gaps(machines: Sequence[Result], workload: str | None = None) -> list[str]:
    """Sentences on each baseline that differs from the first machine's because of the host."""
    with_gpu = [machine for machine in machines if machine.machine.get("gpu")]
    if not with_gpu:
        return []
    first, *others = with_gpu
    ours = {case.id: case for case in first.cases if case.seconds and case.trials}
    ours = {name: case for name, case in ours.items() if workload in (None, title_of(case))}
    sentences: list[str] = []
    for other in others:
        pairs = defaultdict(list)
        for case in other.cases:
            if case.seconds and case.trials and case.id in ours and case.unit == ours[case.id].unit:
                pairs[title_of(case)].append((ours[case.id], case))
        sentences += filter(None, (_host_gap(t, first, other, p) for t, p in pairs.items()))
    return sentences


def _host_gap(
    title: str, first: Result, other: Result, pairs: Sequence[tuple[CaseResult, CaseResult]]
) -> str | None:
    baseline = next((pair for pair in pairs if first.baseline_of(pair[0]) is pair[0]), None)
    if baseline is None or "data" in _unlike(first, other, baseline[0]):
        return None
    gap = ratio_of(baseline[1], baseline[0])
    slower, machine = (baseline[1], other) if gap.value < 1 else (baseline[0], first)
    wide = gap.differs and abs(math.log(gap.value)) >= _WIDE_GAP
    if not wide or bottleneck_of(slower, machine.machine) not in ("input", "host"):
        return None
    speed = f"{gap.value:.0%} of the speed of {first.name}"
    opening = f"{other.name} runs {title}'s baseline at {speed}"
    busy = [p for p in pairs if bottleneck_of(p[0], first.machine) == "device"]
    busy = [p for p in busy if bottleneck_of(p[1], other.machine) == "device"]
    busy = [p for p in busy if training_of(p[0]) == training_of(baseline[0])] or busy
    if busy:
        tuned = min(busy, key=lambda pair: pair[0].seconds or 0)
        cards = speedup(tuned[1].trials, tuned[0].trials).value
        evidence = f"a case that keeps both GPUs busy at {cards:.0%}"
    else:
        ours, theirs = (case.number("gpu_utilization") for case in baseline)
        if not ours or not theirs:
            return None
        cards = gap.value * ours / theirs
        evidence = f"its GPU, while it is busy, at {cards:.0%}"
    if math.log(cards) / math.log(gap.value) > 0.5:  # the cards differ by about as much
        return None
    return f"{opening}, and {evidence}, so the gap comes from the host, not from the GPU."


def read_prices(options: Sequence[str], machines: Sequence[Result]) -> dict[str, float]:
    """Parse `--price LABEL=PER_HOUR` options into a price for each label."""
    prices: dict[str, Any] = {}
    labels = list(dict.fromkeys(machine.label for machine in machines))
    for option in options:
        label, equals, price = option.rpartition("=")
        if not equals:
            raise InputError(f"--price {option}: write LABEL=PER_HOUR, as in --price h100=2.5.")
        if label not in labels:
            raise InputError(
                f'--price: no file has the label "{label}". {choices_hint(label, labels)}'
            )
        prices[label] = checked(number(above=0), price, f"--price {label}")
    return prices


def cost_per_million(case: CaseResult, per_hour: float | None) -> float | None:
    if per_hour is None or case.seconds is None or case.workload is None:
        return None
    return per_hour / 3600 * case.seconds * 1e6


def costs(comparison: MachineComparison, prices: Mapping[str, float]) -> list[Cost]:
    """What each priced machine's case costs, cheapest first."""
    priced = [
        (cost, best)
        for best in comparison.best_cases
        if (cost := cost_per_million(best.case, prices.get(best.machine.label)))
    ]
    priced.sort(key=lambda pair: pair[0])
    # A trial's cost is its time by the price, so costs take the same test as times.
    paid = [
        replace(best.case, trials=tuple(t * prices[best.machine.label] for t in best.case.trials))
        for _, best in priced
    ]
    return [
        Cost(best, prices[best.machine.label], cost, ratio_of(own, paid[0]))
        for (cost, best), own in zip(priced, paid, strict=True)
    ]
