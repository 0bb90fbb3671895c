"""Numbers as tables and plots write them."""

import math

from trainsweep.analysis.diagnosis import Diagnosis, limit_word
from trainsweep.analysis.ranking import Row
from trainsweep.analysis.statistics import SAME_WITHIN, Ratio, rate_interval
from trainsweep.analysis.statistics import times as times
from trainsweep.result.records import CaseResult, Result

MISSING = "n/a"
MATMUL_SHARE = (
    "its FLOP/s as a share of the matrix multiplication that was measured here, in its precision."
    " It is not MFU, which is a share of the data sheet's peak."
)
SIGNS = {
    "~": f"~ means the same speed, to within {SAME_WITHIN:.0%}.",
    "?": "? means that the trials cannot tell: too few for their noise, or disturbed.",
}


def rate(value: float | None) -> str:
    if value is None:
        return MISSING
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def speed(case: CaseResult) -> str:
    """The rate with its unit, as in `1,200 tokens/s`."""
    return f"{rate(case.rate)} {case.unit}s/s"


def rate_title(unit: str) -> str:
    return f"{unit.capitalize()}s/s"


def cost_title(unit: str) -> str:
    return "Cost/1M" if unit == "sample" else f"Cost/1M {unit}s"


def cost_legend(unit: str) -> str:
    return f"{cost_title(unit)} is the cost of a million {unit}s, in the currency of --price."


def price(per_hour: float) -> str:
    return f"{per_hour:{',.2f' if round(per_hour, 2) == per_hour else 'g'}} an hour"


def fixed(value: float | None, pattern: str) -> str:
    return MISSING if value is None else pattern.format(value)


def size(byte_count: float | None) -> str:
    if byte_count is None:
        return MISSING
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if byte_count >= scale:
            return f"{byte_count / scale:.{1 if byte_count < 10 * scale else 0}f} {unit}"
    return f"{byte_count:.0f} B"


def metric(value: float) -> str:
    for prefix, scale in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if value >= scale:
            return f"{rate(value / scale)} {prefix}"
    return f"{value:.0f}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return MISSING
    for unit, scale in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= 0.9995 * scale:
            return f"{seconds / scale:.3g} {unit}" if seconds < 999 else f"{seconds:,.0f} s"
    return f"{seconds / 1e-9:.3g} ns"


def percent(value: float | None) -> str:
    """A whole percentage, rounded down so that a figure under a threshold never reads as it."""
    return MISSING if value is None else f"{math.floor(value + 1e-9)}%"


def cost(value: float | None) -> str:
    return fixed(value, "{:,.2f}" if value and value >= 1 else "{:#.3g}")


def limit(diagnosis: Diagnosis | None) -> str:
    if diagnosis is None:
        return MISSING
    word = limit_word(diagnosis.bottleneck or MISSING, on_gpu=diagnosis.on_gpu)
    return word + ("!" if diagnosis.idle_gpu else "")


def margin_percent(case: CaseResult) -> float | None:
    """The longer side of the rate's 95% interval, in percent of the rate."""
    interval, value = rate_interval(case.trials), case.rate
    if interval is None or value is None:
        return None
    return max(interval[1] / value - 1, 1 - interval[0] / value) * 100


def margin(case: CaseResult) -> str:
    arm = margin_percent(case)
    if arm is None:
        return MISSING
    if arm >= 100:  # "±150%" would include rates below zero
        return "–".join(map(rate, rate_interval(case.trials) or ()))
    return f"±{arm:.{1 if arm < 10 else 0}f}%"


def epoch_share(case: CaseResult) -> str:
    share = case.number("epoch_share")
    return MISSING if share is None else "<1%" if share < 0.01 else percent(100 * share)


def gain(row: Row) -> str:
    return MISSING if row.speedup is None else ratio(row.speedup, row.is_baseline or row.differs)


def ratio(found: Ratio, differs: bool) -> str:
    """The ratio if it is sure, `~` if the speeds are the same, and else the ratio with a `?`."""
    return times(found.value) if differs else "~" if found.is_same else f"{times(found.value)}?"


def memory_bytes(result: Result, case: CaseResult) -> float | None:
    """On a GPU, the peak that PyTorch allocated. On a CPU, the process's, with its workers."""
    if result.machine.get("gpu"):
        return case.number("peak_memory_bytes")
    older = "peak_tree_memory_bytes" not in case.readings
    return case.number("peak_host_memory_bytes" if older else "peak_tree_memory_bytes")


def count(value: float) -> str:
    """An average count: two digits if it is small, and never with an exponent."""
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}" if value >= 0.01 else "<0.01"
