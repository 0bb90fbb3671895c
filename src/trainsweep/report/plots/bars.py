"""Bar charts: the ranking, the ladder, machines side by side, and time to a target."""

import math
from collections.abc import Sequence

from trainsweep.analysis.effects import best_row, ladder
from trainsweep.analysis.machines import MachineComparison
from trainsweep.analysis.ranking import Ranking, Row, baseline_settings, change_of
from trainsweep.analysis.statistics import rate_interval
from trainsweep.plan.axes import Change
from trainsweep.report import numbers
from trainsweep.report.names import row_words
from trainsweep.report.plots.figure import BASELINE, COLOURS, Bar, Plot, bar_chart, colour_of
from trainsweep.result.records import CaseResult, Result

_MOST = 10


def _axis(unit: str) -> str:
    return f"{unit.capitalize()}s per second"


def _labels(ranking: Ranking, rows: Sequence[Row]) -> list[str]:
    words, best = row_words(ranking), best_row(ranking)
    marks = {best.case.id: " (best case)"} if best else {}
    ids = [row.case.id for row in rows]
    return [f"{ranking.places[name]}{marks.get(name, '')}: {words[name]}" for name in ids]


def _bar(label: str, case: CaseResult, remark: str, colour: str) -> Bar:
    text = f"{numbers.rate(case.rate)} ({remark})" if remark else numbers.rate(case.rate)
    return Bar(label, case.rate, rate_interval(case.trials), text, colour)


def _intervals(cases: Sequence[CaseResult]) -> str:
    if all(len(case.trials) > 1 for case in cases):
        return "Lines are 95% intervals."
    return "Lines are 95% intervals; a case with one trial has none."


def ranking_plot(ranking: Ranking, title: str) -> Plot:
    best = best_row(ranking)
    rows = [
        row
        for change in Change
        for place, row in enumerate(ranking.section(change))
        if place < _MOST or row.is_baseline or row is best
    ]
    bars = [
        _bar(label, row.case, numbers.gain(row) if row.speedup else "", colour_of(row))
        for label, row in zip(_labels(ranking, rows), rows, strict=True)
    ]
    cut = f" Shown: the {_MOST} fastest of each kind." if len(rows) < len(ranking.rows) else ""
    lines = _intervals([row.case for row in rows])
    caption = f"Throughput and speed-up; ~ is the same speed, and ? is unsure. {lines}{cut}"
    return Plot("ranking", bar_chart(f"Throughput: {title}", bars, _axis(ranking.unit)), caption)


def ladder_plot(ranking: Ranking, title: str) -> Plot | None:
    top = best_row(ranking)
    steps = ladder(ranking, top) if top else []
    if len(steps) < 2:
        return None
    bars = []
    for step in steps:
        remark = numbers.ratio(step.gain, step.differs) if step.gain else ""
        label = f"{ranking.places[step.row.case.id]}: {step.words}"
        bars.append(_bar(label, step.row.case, remark, colour_of(step.row)))
    figure = bar_chart(f"From the baseline to the best case: {title}", bars, _axis(ranking.unit))
    caption = (
        "Each bar adds to the one above, and is compared with it; ~ is the same speed, and ? is"
        " unsure. Changes share a bar where none between was measured."
    )
    return Plot("ladder", figure, caption)


def machines_plot(comparisons: Sequence[MachineComparison]) -> Plot:
    """Bars for each machine's baseline and fastest cases, from one workload's comparisons."""
    first, shown = comparisons[0], []
    machines = {
        id(best.machine): best for comparison in comparisons for best in comparison.best_cases
    }
    for best in machines.values():
        baseline = best.machine.baseline_of(best.case)
        if baseline and baseline.seconds and baseline.unit == first.unit:
            shown.append((f"{best.machine.name}: baseline", baseline, BASELINE))
    for comparison in comparisons:
        for best in comparison.best_cases:
            machine, case = best.machine, best.case
            colour = COLOURS[change_of(case, baseline_settings(machine, case))]
            colour = BASELINE if machine.baseline_of(case) is case else colour
            shown.append((f"{machine.name}: fastest at {comparison.training}", case, colour))
    bars = [_bar(label, case, "", colour) for label, case, colour in shown]
    figure = bar_chart(f"Machines side by side: {first.workload}", bars, _axis(first.unit))
    lines = _intervals([case for _, case, _ in shown])
    return Plot("machines", figure, f"Each machine's baseline and fastest cases. {lines}")


def learning_plot(machine: Result, ranking: Ranking, title: str) -> Plot | None:
    rows = [row for row in ranking.rows if row.case.readings.get("scores")]
    rows.sort(key=lambda row: row.case.number("seconds_to_target") or math.inf)
    bars, rows = [], rows[: 3 * _MOST]
    for label, row in zip(_labels(ranking, rows), rows, strict=True):
        seeds = row.case.each("seconds_to_target")
        reached = [seconds for seconds in seeds if seconds is not None]
        seconds = row.case.number("seconds_to_target")
        text = "not reached" if seconds is None else numbers.duration(seconds)
        spread = (min(reached), max(reached)) if reached else None
        text += f" ({len(reached)} of {len(seeds)} seeds)"
        bars.append(Bar(label, seconds, spread, text, colour_of(row)))
    if not bars:
        return None
    heading = f"Time to a score of {machine.scenario.get('target')}: {title}"
    figure = bar_chart(heading, bars, "Seconds of training (shorter is better)")
    caption = "The median over seeds. Lines span the seeds that reached the target."
    return Plot("time-to-target", figure, caption)
