"""The long table: a row for each file and planned case."""

import os
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from trainsweep.analysis.diagnosis import diagnose_case
from trainsweep.analysis.prices import cost_per_million
from trainsweep.analysis.ranking import baseline_settings, largest_change
from trainsweep.analysis.score import score_of
from trainsweep.analysis.statistics import rate_interval, speedup
from trainsweep.plan.axes import Change
from trainsweep.plan.settings import AXES
from trainsweep.result.limits import KINDS
from trainsweep.result.read import read_results
from trainsweep.result.readings import COLUMNS
from trainsweep.result.records import CaseResult, Result

if TYPE_CHECKING:
    import pandas as pd

_NAMES = ("file", "label", "case", "workload")
_OUTCOME = ("status", "reason")
_SPEED = (
    "seconds",
    "samples_per_second",
    "samples_per_second_low",
    "samples_per_second_high",
    "speedup",
    "speedup_low",
    "speedup_high",
    "trials",
)
_ENDS = {"": "value", "_low": "low", "_high": "high"}
_SCORES = {f"score_{kind}{end}": f"{kind}.{own}" for kind in KINDS for end, own in _ENDS.items()}
_REMARKS = (
    "changes",
    "checked",
    "check",
    "disturbed",
    "bottleneck",
    "evidence",
    "throttling",
    "data",
    "notes",
    "unit",
)


def load(*files: str | os.PathLike[str]) -> "pd.DataFrame":
    """Result files as one table, with a row for each file and planned case.

    A file that cannot be read raises `ValueError`, which names it and the cause.
    """
    import pandas as pd

    columns, rows = long_table(read_results(files), {})
    frame = pd.DataFrame(rows, columns=columns)
    numbers = {*_SPEED, *COLUMNS, *_SCORES} - {"trials"}
    return frame.astype({name: float for name in columns if name in numbers})


def long_table(
    results: Sequence[Result], prices: Mapping[str, float]
) -> tuple[list[str], list[dict[str, Any]]]:
    """The columns, and rows that each have every column."""
    keys = {key for result in results for case in result.cases for key in case.settings}
    cost = ["cost_per_million_samples"] if prices else []
    scored = [(result, _score(result)) for result in results]
    scores = ["suite", *_SCORES] if any(score for _, score in scored) else []
    fixed = (*_OUTCOME, *_SPEED, *COLUMNS, *cost, *_REMARKS, *scores)
    columns = [*_NAMES, *AXES, *sorted(keys - {*_NAMES, *AXES, *fixed}), *fixed]
    blank = dict.fromkeys(columns)
    rows = [blank | _row(own, case, prices) | score for own, score in scored for case in own.cases]
    return columns, rows


def _changes(result: Result, case: CaseResult) -> str | None:
    if case.workload is None:
        return None
    change = largest_change(case, baseline_settings(result, case))
    return (Change.LEARNING if change is Change.UNRANKED else change).name.lower()


def _row(result: Result, case: CaseResult, prices: Mapping[str, float]) -> dict[str, Any]:
    baseline = result.baseline_of(case)
    low, high = (rate_interval(case.trials) if case.seconds else None) or (None, None)
    reference = baseline.seconds if baseline and baseline.unit == case.unit else None
    ratio = None
    if baseline and baseline is not case and reference and case.seconds:
        timed = case.trials and baseline.trials
        ratio = speedup(case.trials, baseline.trials, paired=True) if timed else None
    diagnosis = diagnose_case(case, result.machine)
    throttling = case.readings.get("throttling")
    cost = cost_per_million(case, result.price(prices))
    return {
        **({"cost_per_million_samples": cost} if prices else {}),
        "bottleneck": diagnosis and diagnosis.bottleneck,
        "changes": _changes(result, case),
        "checked": case.checked,
        "check": case.readings.get("check") if case.workload else None,
        "disturbed": case.disturbed,
        "evidence": diagnosis and diagnosis.evidence,
        **case.settings,
        # Without a loader, a script's batch size cannot be seen.
        **(
            {"batch_size": None}
            if case.is_command and case.seconds and not case.number("batch_size_used")
            else {}
        ),
        "file": result.file,
        "label": result.label,
        "case": case.id,
        "workload": case.workload,
        "status": case.status,
        "reason": case.reason,
        "unit": case.unit,
        "seconds": case.seconds,
        "samples_per_second": case.rate if case.workload else None,
        "samples_per_second_low": low,
        "samples_per_second_high": high,
        "speedup": reference / case.seconds if reference and case.seconds else None,
        "speedup_low": ratio.low if ratio else None,
        "speedup_high": ratio.high if ratio else None,
        "trials": len(case.trials),
        **{name: case.number(name) for name in COLUMNS},
        "data": result.data.get(str(case.workload), {}).get("kind"),
        "throttling": ", ".join(map(str, throttling)) if isinstance(throttling, list) else None,
        "notes": " ".join(case.notes) or None,
    }


def _score(result: Result) -> dict[str, Any]:
    if (score := score_of(result)) is None:
        return {}
    return {"suite": score.suite, **{name: attrgetter(own)(score) for name, own in _SCORES.items()}}
