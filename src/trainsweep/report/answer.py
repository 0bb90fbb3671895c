"""The sentences that open a report: any warning, what to use, why, and what more there is."""

from collections.abc import Mapping, Sequence
from statistics import median

from trainsweep.analysis.diagnosis import diagnose_case
from trainsweep.analysis.machines import (
    MachineComparison,
    compare_machines,
    cost_per_million,
    host_gaps,
)
from trainsweep.analysis.ranking import Ranking, rank
from trainsweep.analysis.reliability import warning_for
from trainsweep.plan.axes import Change
from trainsweep.report import numbers
from trainsweep.result.records import Result

LIMITS = {
    "input": "waits for its data",
    "host": "is held back by its Python code",
    "device": "is limited by computation",
    None: "cannot be diagnosed",
}


def warnings(machines: Sequence[Result]) -> list[str]:
    """What must be said first: that some cases were disturbed, or are too unsteady to rank."""
    found = [(machine.name, warning_for(machine.cases)) for machine in machines]
    return [text if len(found) == 1 else f"{name}: {text}" for name, text in found if text]


def answer(machines: Sequence[Result], prices: Mapping[str, float]) -> list[str]:
    return [*warnings(machines), *_findings(machines, prices)]


def _findings(machines: Sequence[Result], prices: Mapping[str, float]) -> list[str]:
    if all(machine.foreign for machine in machines):
        return _foreign(machines)
    found = compare_machines(machines)
    if not found:
        return [
            "No case that trains for real was measured.",
            "So there is no machine or setting to recommend.",
            "The table of all cases gives each one's status and reason.",
        ]
    comparison = found[0]
    fastest, *others = comparison.best_cases
    ranking = next(r for r in rank(fastest.machine) if r.title == comparison.workload)
    if not others:
        return [_settings(fastest.machine, ranking), _why(fastest.machine, ranking), _more(ranking)]
    second, speed = others[0], f"{numbers.rate(fastest.case.rate)} samples per second"
    if fastest.case.disturbed or second.case.disturbed:
        lead = f"reaches {speed}, which this run cannot compare with"
    elif second.ratio.differs:
        lead = f"is the fastest, with {speed}, {numbers.times(1 / second.ratio.value)} the speed of"
    elif second.ratio.p_value is None:
        lead = f"reaches {speed}, from too few trials to tell it from"
    else:
        lead = f"reaches {speed}, which is within the noise of"
    but = f", but {' and '.join(second.caveats)}" if second.caveats else ""
    leaders = {c.workload: c.best_cases[0].machine for c in reversed(found)}
    elsewhere = [f"{m.name} leads for {w}" for w, m in leaders.items() if m is not fastest.machine]
    opening = f"For {comparison.title}, {fastest.machine.name} {lead} {second.machine.name}{but}"
    gaps = host_gaps([fastest.machine, second.machine]) or host_gaps(machines)
    return [
        f"{'; '.join([opening, *elsewhere[:3]])}.",
        _settings(fastest.machine, ranking),
        _cheapest(comparison, prices) or (gaps[0] if gaps else _why(fastest.machine, ranking)),
    ]


def _cheapest(comparison: MachineComparison, prices: Mapping[str, float]) -> str | None:
    costs = sorted(
        (cost, best.machine.name)
        for best in comparison.best_cases
        if (cost := cost_per_million(best.case, prices.get(best.machine.label)))
    )
    if len(costs) < 2:
        return None
    (lowest, name), (following, other) = costs[:2]
    return (
        f"At these prices, a million samples cost least on {name}: {numbers.cost(lowest)}, against"
        f" {numbers.cost(following)} on {other}."
    )


def _settings(machine: Result, ranking: Ranking) -> str:
    where = f"On {machine.name}"
    if leaders := ranking.leaders(Change.SPEED):
        best, tied = leaders[0], len(leaders) - 1
        cases = "case is" if tied == 1 else "cases are"
        ties = f" ({tied} other {cases} within its noise)" if tied else ""
        return (
            f"{where}, {ranking.title} trains {numbers.gain(best)} as fast as its baseline, at the"
            f" same precision and batch, with {best.words}{ties}."
        )
    row = ranking.baseline or ranking.rows[0]
    rate = f"{numbers.rate(row.case.rate)} samples per second"
    if ranking.baseline is None:
        return f"{where}, {ranking.title} reached {rate} with {row.words}."
    speed = f"{where}, {ranking.title}'s baseline trains {rate}"
    if len(ranking.section(Change.SPEED)) == 1:
        return f"{speed}, and no other case with the same precision and batch was measured."
    if ranking.undecided(Change.SPEED):
        return f"{speed}, and this run could not tell whether another case is faster."
    if len(ranking.baseline.case.trials) < 2:
        return f"{speed}, and one trial is too few to name a faster case."
    return f"{speed}, and no case with the same precision and batch is measurably faster."


def _why(machine: Result, ranking: Ranking) -> str:
    row = ranking.baseline or ranking.rows[0]
    diagnosis = diagnose_case(row.case, machine.machine)
    assert diagnosis is not None
    subject = "The baseline" if row.is_baseline else "That case"
    return f"{subject} {LIMITS[diagnosis.bottleneck]}: {diagnosis.evidence}."


def _more(ranking: Ranking) -> str:
    kinds = {
        Change.PRECISION: "other precision",
        Change.LEARNING: "another batch, which changes what is learned,",
    }
    gains = [
        f"{name} reaches {numbers.gain(rows[0])}"
        for kind, name in kinds.items()
        if (rows := ranking.leaders(kind))
    ]
    if gains:
        return f"Against the baseline, {', and '.join(gains)}."
    tried = [name.partition(",")[0] for kind, name in kinds.items() if ranking.section(kind)]
    if not tried:
        return "Other precision and other batches were not measured."
    if any(map(ranking.undecided, kinds)):
        return f"This run could not tell what {' or '.join(tried)} gains."
    if any(len(row.case.trials) > 1 for kind in kinds for row in ranking.section(kind)):
        return f"No gain beyond the noise shows from {' or '.join(tried)}."
    return f"One trial is too few to tell what {' or '.join(tried)} gains."


def _foreign(files: Sequence[Result]) -> list[str]:
    times = [{case.id: case.seconds for case in file.cases if case.seconds} for file in files]
    count = len({case.id for file in files for case in file.cases})
    ratios = [times[0][name] / seconds for name, seconds in times[-1].items() if name in times[0]]
    if len(files) > 1 and ratios:
        middle = (
            f"Over the {len(ratios)} that both have, {files[-1].name} runs at a median"
            f" {numbers.times(median(ratios))} the speed of {files[0].name}."
        )
    elif every := [seconds for file in times for seconds in file.values()]:
        shortest, longest = numbers.duration(min(every)), numbers.duration(max(every))
        middle = f"Their median times run from {shortest} to {longest}."
    else:
        middle = "None of them has a timing."
    return [
        f"This report covers {count:,} benchmark{'' if count == 1 else 's'} from pytest-benchmark.",
        middle,
        "A file's rounds share one process, so they cannot show whether a difference is noise.",
    ]
