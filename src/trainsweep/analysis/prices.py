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

_MOST_PRICE = 1e12


@dataclass(frozen=True)
class Cost:
    best: BestCase
    per_hour: float
    per_million: float
    ratio: Ratio
    """What it trains for the money, relative to the cheapest machine."""


def read_prices(options: Sequence[str], machines: Sequence[Result]) -> dict[str, float]:
    """Parse `--price LABEL=PER_HOUR` options into a price for each label, or column's name."""
    prices: dict[str, Any] = {}
    labels = list(dict.fromkeys(name for own in machines for name in (own.label, own.name)))
    for option in options:
        label, equals, price = option.rpartition("=")
        if not equals:
            raise InputError(f"--price {option}: write LABEL=PER_HOUR, as in --price h100=2.5.")
        if label not in labels:
            raise InputError(
                f'--price: no file has the label "{label}". {choices_hint(label, labels)}'
            )
        per_hour = checked(number(above=0), price, f"--price {label}")
        if not 1 / _MOST_PRICE < per_hour < _MOST_PRICE:
            raise InputError(f"--price {option}: a price must lie between 1e-12 and 1e12.")
        if prices.setdefault(label, per_hour) != per_hour:
            raise InputError(f'--price: "{label}" is given two prices.')
    return prices


def cost_per_million(case: CaseResult, per_hour: float | None) -> float | None:
    if per_hour is None or case.seconds is None or case.workload is None:
        return None
    return per_hour / 3600 * case.seconds * 1e6


def costs(comparison: MachineComparison, prices: Mapping[str, float]) -> list[Cost]:
    """What each priced machine's case costs, cheapest first."""
    priced = [
        (cost, per_hour, best)
        for best in comparison.best_cases
        if (per_hour := best.machine.price(prices))
        and (cost := cost_per_million(best.case, per_hour))
    ]
    priced.sort(key=lambda pair: pair[0])
    # A trial's cost is its time by the price, so costs take the same test as times.
    paid = [
        replace(best.case, trials=tuple(t * per_hour for t in best.case.trials))
        for _, per_hour, best in priced
    ]
    return [
        Cost(best, per_hour, cost, ratio_of(own, paid[0]))
        for (cost, per_hour, best), own in zip(priced, paid, strict=True)
    ]
