"""Steps and drift, for people and as rows."""

from collections.abc import Sequence
from statistics import median
from typing import Any

from trainsweep.analysis.facts import TITLES, differing_facts
from trainsweep.analysis.history import LEAST_RUNS, History, Shift
from trainsweep.report.blocks import Block, Item, Row, Table
from trainsweep.result.series import Series

STEP_COLUMNS = (
    "case",
    "index",
    "change",
    "quantity",
    "commit_before",
    "commit_after",
    "machine",
    "first_index",
)
QUANTITIES = {"samples_per_second": "Samples per second", "seconds": "Seconds", "value": "Value"}


def series_name(series: Series) -> str:
    return f"{series.case} on {series.machine}" if series.machine else series.case


def step_rows(histories: Sequence[History]) -> list[dict[str, Any]]:
    return [
        {
            "case": history.series.case,
            "index": step.after.index,
            "change": step.change,
            "quantity": history.series.quantity,
            "commit_before": step.before.commit,
            "commit_after": step.after.commit,
            "machine": history.series.machine,
            "first_index": (step.first_part or step.after).index,
        }
        for history in histories
        for step in history.steps
    ]


def drift_lines(histories: Sequence[History]) -> list[str]:
    return [
        f"drift: {h.series.case}: {d.change:+.1%} from run {d.before.index} to {d.after.index}"
        for h in histories
        for d in h.drifts
    ]


def history_blocks(histories: Sequence[History], threshold: float) -> list[Block]:
    rows: list[Row] = []
    remarks: list[Block] = []
    warnings: list[Block] = []
    last_runs: dict[str | None, int] = {}
    for series in (history.series for history in histories if history.series.points[0].result):
        last_runs[series.machine] = max(last_runs.get(series.machine, 0), series.points[-1].index)
    for history in histories:
        name = series_name(history.series)
        for step in history.steps:
            runs = f"{step.first_part.index} to" if step.first_part else "at"
            rows.append(_row(name, "step", f"{runs} {step.after.index}", step))
            if others := _also_changed(step):
                remarks.append(Item(f"At run {step.after.index}, {others} changed too."))
        warnings += [Item(f"{name}: {text}") for text in _latest(history, last_runs, threshold)]
        for drift in history.drifts:
            rows.append(_row(name, "drift", f"{drift.before.index} to {drift.after.index}", drift))
    blocks: list[Block] = []
    if rows:
        quantities = " or ".join({QUANTITIES[h.series.quantity].lower(): 0 for h in histories})
        blocks += [Table(("Case", "Kind", "Run", "Change", "Commits"), rows, (0, 1, 4))]
        blocks += [
            Item(f"Changes are in {quantities}. Runs count from 0."),
            *dict.fromkeys(remarks),
        ]
    short = sum(len(history.series.points) < 2 * LEAST_RUNS for history in histories)
    quiet = sum(not history.steps and not history.drifts for history in histories) - short
    outliers = sum(len(history.outliers) for history in histories)
    of_all = f"of {len(histories)} series"
    sentences = {
        f"{quiet} {of_all}: no lasting step or drift of {100 * threshold:g}%.": quiet,
        f"{short} {of_all}: too short to tell, with under {2 * LEAST_RUNS} runs.": short,
        f"Lone outliers ignored: {outliers}.": outliers,
    }
    return blocks + warnings + [Item(text) for text, count in sentences.items() if count]


def _latest(history: History, last_runs: dict[str | None, int], threshold: float) -> list[str]:
    """Warnings about the last runs, which are too recent to count as a step."""
    points, found = history.series.points, []
    if points[-1].index < last_runs.get(history.series.machine, 0):
        found.append(f"it was last measured in run {points[-1].index}.")
    level = history.steps[-1].after.index if history.steps else 0
    earlier = [point.value for point in points[: 1 - LEAST_RUNS] if point.index >= level][-10:]
    if len(earlier) >= LEAST_RUNS:
        latest, usual = points[-1].value, median(earlier)
        if abs(latest / usual - 1) > max(threshold, 2 * (max(earlier) - min(earlier)) / usual):
            found.append(f"the latest run is {latest / usual - 1:+.0%}, too recent to call a step.")
    return found


def _row(name: str, kind: str, runs: str, shift: Shift) -> list[str]:
    commits = [point.commit[:10] for point in (shift.before, shift.after) if point.commit]
    return [name, kind, runs, f"{shift.change:+.1%}", " to ".join(commits)]


def _also_changed(step: Shift) -> str:
    if step.before.result is None or step.after.result is None:
        return ""
    differing = differing_facts([step.before.result, step.after.result])
    return ", ".join(
        f"{TITLES.get(key, key)} ({old or 'none'} to {new or 'none'})"
        for key, (old, new) in differing.items()
        if key != "commit" and not key.startswith("code of")
    )
