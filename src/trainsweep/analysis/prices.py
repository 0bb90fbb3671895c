"""What a training costs on each machine, at the prices that the user gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from trainsweep.analysis.machines import BestCase, MachineComparison
from trainsweep.analysis.ranking import ratio_of
from trainsweep.analysis.statistics import Ratio
from trainsweep.errors import InputError, choices_hint
from trainsweep.plan.axes import checked, number
from trainsweep.result.records import CaseResult, Result


@dataclass(frozen=True)
class Cost:
    best: BestCase
    per_hour: float
    per_million: float
    ratio: Ratio
    """What it trains for the money, relative to the cheapest machine."""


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
