"""Machines against each other: their best cases on equal terms, and where a gap comes from."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trainsweep.analysis.diagnosis import bottleneck_of
from trainsweep.analysis.facts import differing_run_facts
from trainsweep.analysis.memo import once_for_each
from trainsweep.analysis.ranking import (
    Training,
    baseline_settings,
    differences,
    ratio_of,
    title_of,
    training_of,
)
from trainsweep.analysis.statistics import Ratio, speedup
from trainsweep.result.records import CaseResult, Result

_OTHER_TRAININGS = 2
_MOST_NAMED = 3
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


def compare_machines(machines: Sequence[Result]) -> list[MachineComparison]:
    """Compare at the usual baseline's precision and batch, then at the fastest shared others."""
    found = []
    for key in dict.fromkeys(key for machine in machines for key in _real_cases(machine)):
        by_training = _best_cases(machines, key)
        baselines = Counter(
            training
            for machine in machines
            for training, cases in _real_cases(machine).get(key, {}).items()
            if any(machine.baseline_of(case) is case for case in cases)
        )
        usual = [training for training, _ in baselines.most_common(1)]
        most = max(map(len, by_training.values()))
        shared = [t for t in by_training if len(by_training[t]) == most and t not in usual]
        shared.sort(key=lambda t: min(map(_merit, by_training[t].values())))
        # One machine's lack of a precision must not hide what several others reach with it.
        several = [t for t in by_training if len(by_training[t]) > 1]
        best = min(
            several,
            key=lambda t: (
                t.effective_batch not in [u.effective_batch for u in usual],
                min(map(_merit, by_training[t].values())),
            ),
            default=None,
        )
        for training in dict.fromkeys(filter(None, [*usual, *shared[:_OTHER_TRAININGS], best])):
            found.append(_compare(training, by_training[training], machines))
    return found


def faster_on_other_terms(
    machines: Sequence[Result], comparisons: Sequence[MachineComparison]
) -> list[MachineComparison]:
    """Terms that one workload's comparisons leave out, as only some machines measured them.

    For each machine, those of its fastest case that outruns the first comparison's leader.
    """
    found: list[MachineComparison] = []
    for unit in dict.fromkeys(comparison.unit for comparison in comparisons):
        told = [comparison for comparison in comparisons if comparison.unit == unit]
        key, to_beat = (told[0].workload, unit), _merit(told[0].best_cases[0].case)
        by_training = _best_cases(machines, key)
        most = max(map(len, by_training.values()))
        others = [
            _compare(training, cases, machines)
            for training, cases in by_training.items()
            if len(cases) < most or most == 1
            if all(training != comparison.training for comparison in told)
        ]
        leaders: dict[int, MachineComparison] = {}
        for other in sorted(others, key=lambda other: _merit(other.best_cases[0].case)):
            best = other.best_cases[0]
            if not best.case.disturbed and (best.case.seconds or 0) < to_beat[1]:
                leaders.setdefault(id(best.machine), other)
        found += leaders.values()
    return found


@once_for_each
def _real_cases(machine: Result) -> dict[_Counted, dict[Training, list[CaseResult]]]:
    """The measured cases that train for real, by their workload and their training."""
    found: dict[_Counted, dict[Training, list[CaseResult]]] = {}
    for case in machine.cases:
        if case.seconds and case.trials and (training := training_of(case)):
            found.setdefault((title_of(case), case.unit), {}).setdefault(training, []).append(case)
    return found


def _merit(case: CaseResult) -> tuple[bool, float]:
    """Sorts the fastest first, but a disturbed case after all others, as it cannot be ranked."""
    return bool(case.disturbed), case.seconds or 0


def _best_cases(machines: Sequence[Result], key: _Counted) -> dict[Training, dict[int, CaseResult]]:
    """For each training of one workload, each machine's best case, by the machine's index."""
    best: dict[Training, dict[int, CaseResult]] = {}
    for index, machine in enumerate(machines):
        for training, cases in _real_cases(machine).get(key, {}).items():
            best.setdefault(training, {})[index] = min(cases, key=_merit)
    return best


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
            differences(case.known_settings, baseline) or "baseline",
            ratio_of(case, best),
            [] if case is best else _caveats(leader, best, machines[index], case),
        )
        for index, case in ordered
    ]
    title = title_of(best)
    own = {index: machine for index, machine in enumerate(machines) if not machine.foreign}
    holders = sum(any(title_of(case) == title for case in m.cases) for m in own.values())
    absent = [
        (machine, _why_absent(machine, best, training))
        for index, machine in own.items()
        if index not in cases and holders > 1
    ]
    return MachineComparison(title, str(best.unit), training, best_cases, absent)


def _why_absent(machine: Result, best: CaseResult, training: Training) -> str:
    units = [c.unit for c in machine.cases if c.seconds and title_of(c) == title_of(best)]
    if not units:
        return "none measured"
    if best.unit not in units:
        return f"counts {units[0]}s"
    others = sorted(
        _real_cases(machine).get((title_of(best), best.unit), {}),
        key=lambda other: (other.precision, other.effective_batch or 0),
    )
    if not others:
        return "no case that trains for real"
    if len(others) > _MOST_NAMED:
        return f"not measured at {training}"
    terms = [str(other) for other in others]
    if all(other.precision == training.precision for other in others):
        terms = [term.removeprefix(f"{training.precision}, ") for term in terms]
    return f"measured only at {' and at '.join(terms)}"


def _passed_over(machine: Result, case: CaseResult) -> list[str]:
    """A caveat, if the machine has a faster figure on the same terms that was disturbed."""
    training = training_of(case)
    alike = _real_cases(machine)[title_of(case), case.unit][training] if training else []
    if any((other.rate or 0) > (case.rate or 0) for other in alike):
        return [f"a faster case on {machine.name} was disturbed, and is left out"]
    return []


def _caveats(leader: Result, best: CaseResult, machine: Result, case: CaseResult) -> list[str]:
    found = [f"their {what} differs" for what in _unlike(leader, machine, best)]
    if not any(own.id == best.id and own.status != "not_run" for own in machine.cases):
        found.append(f"{machine.name} did not try {leader.name}'s best case")
    for side, own in ((leader, best), (machine, case)):
        if own.disturbed:
            found.append(f"{side.name} was disturbed ({own.disturbance})")
        found += _passed_over(side, own)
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
        gpus = speedup(tuned[1].trials, tuned[0].trials).value
        evidence = f"a case that keeps both GPUs busy at {gpus:.0%}"
    else:
        ours, theirs = (case.number("gpu_utilization") for case in baseline)
        if not ours or not theirs:
            return None
        gpus = gap.value * ours / theirs
        evidence = f"its GPU, while it is busy, at {gpus:.0%}"
    if math.log(gpus) / math.log(gap.value) > 0.5:  # the GPUs differ by about as much
        return None
    return f"{opening}, and {evidence}, so the gap comes from the host, not from the GPU."
