"""Which machine is the fastest for a workload, and which the cheapest, beyond the noise."""

from collections.abc import Mapping, Sequence

from trainsweep.analysis.effects import best_row
from trainsweep.analysis.machines import BestCase, MachineComparison
from trainsweep.analysis.prices import costs
from trainsweep.analysis.ranking import Ranking
from trainsweep.analysis.statistics import Ratio
from trainsweep.report import numbers
from trainsweep.report.names import joined


def winners(
    comparisons: Sequence[MachineComparison],
    rankings: Sequence[Ranking],
    prices: Mapping[str, float],
) -> list[str]:
    """Sentences on one workload's first comparison, and on any other with another outcome."""
    advised = {id(row.case) for ranking in rankings if (row := best_row(ranking))}
    sentences, told = [], set()
    # Another precision is told of even with the same leaders, where it is the best of all.
    alike = [
        c
        for c in comparisons
        if c.training.effective_batch == comparisons[0].training.effective_batch
    ]
    fastest = min(alike, key=lambda c: c.best_cases[0].case.seconds or 0, default=None)
    priced = [(found[0].per_million, n) for n, c in enumerate(alike) if (found := costs(c, prices))]
    cheapest = alike[min(priced)[1]] if priced else None
    for comparison in comparisons:
        leaders = tuple(best.machine.name for best in leading(comparison, prices))
        outcome = comparison.unit, len(comparison.best_cases), leaders
        if outcome not in told or comparison is fastest or comparison is cheapest:
            told.add(outcome)
            sentences.append(_fastest(comparison, advised))
            sentences += filter(None, [_cheapest(comparison, prices, advised)])
            sentences += caveats(comparison)
    return sentences


def other_terms(comparison: MachineComparison, prices: Mapping[str, float]) -> str:
    """A figure that outruns the fastest machine's, on terms that not every machine measured."""
    best, absent = comparison.best_cases[0], [machine.name for machine, _ in comparison.absent]
    each = (
        f"{numbers.cost(c.per_million)} on {c.best.machine.name}" for c in costs(comparison, prices)
    )
    cost = f" A million {comparison.unit}s then cost {text}." if (text := ", ".join(each)) else ""
    return (
        f"At {comparison.training}, which {joined(absent)} did not measure, {best.machine.name}"
        f" reaches {numbers.speed(best.case)} in {_case(best, set())}.{cost}"
    )


def leading(comparison: MachineComparison, prices: Mapping[str, float]) -> list[BestCase]:
    """The case with the highest rate and, if there are prices, the one with the lowest cost."""
    return [comparison.best_cases[0], *(cost.best for cost in costs(comparison, prices)[:1])]


def caveats(comparison: MachineComparison) -> list[str]:
    return [
        f"Take care with {comparison.best_cases[0].machine.name} against {best.machine.name}"
        f" for {comparison.title}: {'; '.join(best.caveats)}."
        for best in comparison.best_cases
        if best.caveats
    ]


def _fastest(comparison: MachineComparison, advised: set[int]) -> str:
    first, *others = comparison.best_cases
    speed = f"{numbers.speed(first.case)} in {_case(first, advised)}"
    doubt = _doubt([(other.machine.name, other.ratio) for other in others])
    if not others:
        text = f"{first.machine.name} reaches {speed}, and there is nothing to compare it with."
    elif doubt:
        text = f"{first.machine.name} reaches {speed}, which {doubt}."
    else:
        leads = [
            f"{numbers.times(1 / o.ratio.value)} the speed of {o.machine.name}" for o in others
        ]
        text = f"{first.machine.name} is the fastest, with {speed}: {joined(leads)}."
    return f"At {comparison.training}, {text}{_left_out(comparison, ())}"


def _cheapest(
    comparison: MachineComparison, prices: Mapping[str, float], advised: set[int]
) -> str | None:
    found = costs(comparison, prices)
    if not found:
        return None
    first, *others = found
    each = [
        f"{numbers.cost(c.per_million)} on {c.best.machine.name} at {numbers.price(c.per_hour)}"
        for c in found
    ]
    leader = f"{first.best.machine.name}, in {_case(first.best, advised)},"
    doubt = _doubt([(f"that on {other.best.machine.name}", other.ratio) for other in others])
    verdict = f"The cost on {leader} {doubt}." if doubt else f"{leader} is the cheapest."
    verdict = verdict if others else "No other cost is known."
    unpriced = [best for best in comparison.best_cases if not best.machine.price(prices)]
    return (
        f"At {comparison.training}, a million {comparison.unit}s cost {joined(each)}."
        f" {verdict}{_left_out(comparison, unpriced)}"
    )


def _doubt(rivals: Sequence[tuple[str, Ratio]]) -> str | None:
    """Why the first machine is not known to beat all its rivals, as the end of a sentence."""
    unknown = [name for name, ratio in rivals if ratio.p_value is None]
    tied = [name for name, ratio in rivals if ratio.p_value is not None and not ratio.differs]
    parts = [f"is within the noise of {joined(tied)}"] if tied else []
    if unknown:
        parts.append(f"cannot be told from {joined(unknown)} (one trial, or a disturbance)")
    return ", and ".join(parts) or None


def _case(best: BestCase, advised: set[int]) -> str:
    if best.machine.baseline_of(best.case) is best.case:
        return "its baseline"
    return "its best case" if id(best.case) in advised else f"the case [{best.words}]"


def _left_out(comparison: MachineComparison, unpriced: Sequence[BestCase]) -> str:
    reasons = [*comparison.absent, *((best.machine, "no price") for best in unpriced)]
    names = [f"{machine.name} ({reason})" for machine, reason in reasons]
    return f" Left out: {joined(names)}." if names else ""
