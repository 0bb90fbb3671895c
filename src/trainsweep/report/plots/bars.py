"""Bar charts: the ranking, the ladder, machines side by side, and time to a target."""

import math
from collections.abc import Sequence

from trainsweep.analysis.effects import best_row, ladder
from trainsweep.analysis.machines import MachineComparison
from trainsweep.analysis.ranking import Ranking
from trainsweep.analysis.statistics import rate_interval
from trainsweep.plan.axes import Change
from trainsweep.report import numbers
from trainsweep.report.plots.figure import COLOURS, GREY, SERIES, Bar, Plot, bar_chart
from trainsweep.result.records import CaseResult, Result

_RATE = "Samples per second"
_LEGEND = {colour: change.value for change, colour in COLOURS.items()}
_MOST = 10


def _bar(label: str, case: CaseResult, remark: str, colour: str) -> Bar:
    text = f"{numbers.rate(case.rate)} ({remark})" if remark else numbers.rate(case.rate)
    return Bar(label, case.rate, rate_interval(case.trials), text, colour)


def _intervals(cases: Sequence[CaseResult]) -> str:
    if all(len(case.trials) > 1 for case in cases):
        return "Lines are 95% intervals."
    return "Lines are 95% intervals; a case with one trial has none."


def ranking_plot(ranking: Ranking, title: str) -> Plot:
    rows = [
        row
        for change in Change
        for place, row in enumerate(ranking.section(change))
        if place < _MOST or row.is_baseline
    ]
    bars = [_bar(row.words, row.case, numbers.gain(row), COLOURS[row.change]) for row in rows]
    cut = f" Shown: the {_MOST} fastest of each kind." if len(rows) < len(ranking.rows) else ""
    lines = _intervals([row.case for row in rows])
    caption = f"Throughput and speed-up; ~ is within the baseline's noise. {lines}{cut}"
    return Plot("ranking", bar_chart(f"Throughput: {title}", bars, _RATE, _LEGEND), caption)


def ladder_plot(ranking: Ranking, title: str) -> Plot | None:
    top = best_row(ranking)
    steps = ladder(ranking, top) if top else []
    if len(steps) < 2:
        return None
    bars = []
    for step in steps:
        remark = "within the noise" if step.gain else ""
        if step.gain and step.gain.differs:
            remark = f"{numbers.times(step.gain.value)} the step before"
        bars.append(_bar(step.words, step.row.case, remark, COLOURS[step.row.change]))
    figure = bar_chart(f"From the baseline to the best case: {title}", bars, _RATE, _LEGEND)
    caption = "Each bar adds to the one above. Changes share a bar where none between was measured."
    return Plot("ladder", figure, caption)


def machines_plot(comparisons: Sequence[MachineComparison]) -> Plot:
    """Bars for each machine's baseline and best cases, from one workload's comparisons."""
    bars, legend, cases = [], {GREY: "Baseline"}, []
    machines = {
        id(best.machine): best for comparison in comparisons for best in comparison.best_cases
    }
    for best in machines.values():
        if (baseline := best.machine.baseline_of(best.case)) and baseline.seconds:
            bars.append(_bar(best.machine.name, baseline, "baseline", GREY))
            cases.append(baseline)
    for comparison, colour in zip(comparisons, SERIES, strict=False):
        legend[colour] = f"Best at {comparison.training}"
        remark = f"best, {comparison.training}"
        bars += [
            _bar(best.machine.name, best.case, remark, colour) for best in comparison.best_cases
        ]
        cases += [best.case for best in comparison.best_cases]
    figure = bar_chart(f"Machines side by side: {comparisons[0].workload}", bars, _RATE, legend)
    return Plot("machines", figure, f"Each machine's baseline and best cases. {_intervals(cases)}")


def learning_plot(machine: Result, ranking: Ranking, title: str) -> Plot | None:
    rows = [row for row in ranking.rows if row.case.readings.get("scores")]
    rows.sort(key=lambda row: row.case.number("seconds_to_target") or math.inf)
    bars = []
    for row in rows[: 3 * _MOST]:
        seeds = row.case.each("seconds_to_target")
        reached = [seconds for seconds in seeds if seconds is not None]
        seconds = row.case.number("seconds_to_target")
        text = "not reached" if seconds is None else numbers.duration(seconds)
        spread = (min(reached), max(reached)) if reached else None
        text += f" ({len(reached)} of {len(seeds)} seeds)"
        bars.append(Bar(row.words, seconds, spread, text, COLOURS[row.change]))
    if not bars:
        return None
    heading = f"Time to a score of {machine.scenario.get('target')}: {title}"
    figure = bar_chart(heading, bars, "Seconds of training (shorter is better)", _LEGEND)
    caption = "The median over seeds. Lines span the seeds that reached the target."
    return Plot("time-to-target", figure, caption)
