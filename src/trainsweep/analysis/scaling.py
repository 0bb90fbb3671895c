"""How throughput grows with the number of devices, and which of them holds the others back."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import median
from typing import Any

from trainsweep.analysis.ranking import Ranking, change_of, differences, training_of
from trainsweep.analysis.statistics import Ratio, speedup
from trainsweep.plan.axes import Change
from trainsweep.result.records import CaseResult

_UNEVEN = 1.15


@dataclass(frozen=True)
class Curve:
    name: str
    points: dict[int, Ratio]
    """For each number of devices, the speed against the same settings on one."""
    change: Change
    """What its case with the most devices changes against the baseline."""


def curves(ranking: Ranking) -> list[Curve]:
    """The speed-up curves over devices, at a fixed global batch and a fixed batch per device."""
    groups: dict[tuple[str, str, str], dict[int, CaseResult]] = defaultdict(dict)
    single = {}
    ignored = {key: ranking.baseline_settings[key] for key in ("batch_size", "parallel", "devices")}
    for case in (row.case for row in ranking.rows if row.case.trials):
        devices, size = int(case.number("devices_used") or 1), case.settings["batch_size"]
        if not isinstance(size, int) or training_of(case) is None:
            continue
        rest = differences({**case.settings, **ignored}, ranking.baseline_settings)
        for batch in (f"global batch {size}", f"batch {size / devices:g} for each device"):
            if case.settings["parallel"] == "none":
                single[batch, rest] = case
            else:
                groups[case.settings["parallel"], batch, rest][devices] = case
    found = []
    for (parallel, batch, rest), cases in groups.items():
        one = cases.get(1) or single.get((batch, rest))
        against = "" if 1 in cases else f"against no {parallel}"
        if one is not None and max(cases) > 1:
            points = {n: speedup(case.trials, one.trials) for n, case in sorted(cases.items())}
            change = change_of(cases[max(cases)], ranking.baseline_settings)
            found.append(
                Curve(", ".join(filter(None, (parallel, batch, rest, against))), points, change)
            )
    return found


def each_device(case: CaseResult, reading: str) -> list[float]:
    values: Any = case.readings.get(f"{reading}_each")
    known = isinstance(values, list | tuple) and all(type(v) in (int, float) for v in values)
    return list(values) if known and len(values) > 1 else []


def imbalance(case: CaseResult) -> list[str]:
    sentences = []
    for reading, verb, what in (
        ("solo_step_seconds", "lags: alone, its fastest step takes", "longer"),
        ("peak_memory_bytes", "holds", "more memory"),
    ):
        if values := each_device(case, reading):
            worst = values.index(max(values))
            others = median(values[:worst] + values[worst + 1 :])
            if values[worst] > _UNEVEN * others > 0:
                excess = values[worst] / others - 1
                sentences.append(f"Device {worst} {verb} {excess:.0%} {what} than the rest.")
    return sentences
