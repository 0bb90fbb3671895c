"""The table of readings: each one's unit, how it combines, and whether it is a column."""

import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Readings = dict[str, Any]
"""Values by the names in `READINGS`. One that could not be read is None."""
Combine = Callable[[Sequence[Any]], Any]


def _known(combine: Combine) -> Combine:
    """Wrap `combine` to skip None values, and to return None if there are no others."""
    return lambda values: (
        combine(known) if (known := [v for v in values if v is not None]) else None
    )


def _median_or_never(values: Sequence[float | None]) -> float | None:
    """Take the median, counting None (target never reached) as infinite, so as not to flatter."""
    middle = statistics.median(math.inf if value is None else value for value in values)
    return middle if middle < math.inf else None


_median = _known(lambda values: values[0] if len(set(values)) == 1 else statistics.median(values))
_largest, _first = _known(max), _known(lambda values: values[0])
_sum = _known(sum)
_union = _known(lambda lists: sorted(set().union(*lists)))
_least_of_each = _known(lambda lists: [min(each) for each in zip(*lists, strict=False)])


@dataclass(frozen=True)
class Reading:
    unit: str
    over_trials: Combine | None
    """How trials combine. None, for a value that is not one number, keeps the median trial's."""
    over_files: Combine | None = None
    """How files' own figures combine. By default, all their trials combine as one run's would."""
    column: bool = True
    """Whether it is a numeric column of the long table."""


def _detail(unit: str) -> Reading:
    return Reading(unit, None, _first, column=False)


READINGS = {
    "tokens_per_second": Reading("1/s", _median),
    "flops_per_second": Reading("1/s", _median),
    "matmul_share": Reading("share", _median),
    # Each file may have had a target of its own.
    "seconds_to_target": Reading("s", _median_or_never, lambda files: files[0]),
    "epochs_to_target": Reading("epochs", _median_or_never, lambda files: files[0]),
    "wall_seconds_to_target": Reading("s", _median_or_never, lambda files: files[0]),
    "cpu_cores": Reading("cores", _median),
    "gpu_utilization": Reading("%", _median),
    "sm_activity": Reading("%", _median),
    "data_wait_share": Reading("share", _median),
    "cpu_seconds_per_sample": Reading("s", _median),
    "peak_memory_bytes": Reading("B", _median),
    "peak_reserved_bytes": Reading("B", _median),
    "peak_host_memory_bytes": Reading("B", _median),
    "peak_tree_memory_bytes": Reading("B", _median),
    "gpu_memory_bytes": Reading("B", _median),
    "gpu_leak_bytes_per_step": Reading("B", _largest, _largest),
    "host_leak_bytes_per_step": Reading("B", _largest, _largest),
    "gpu_power_watts": Reading("W", _median),
    "energy_joules_per_sample": Reading("J", _median),
    "gpu_temperature_celsius": Reading("°C", _largest, _largest),
    "other_gpu_processes": Reading("processes", _largest, _largest),
    "other_cpu_cores": Reading("cores", _largest, _largest),
    "stolen_cpu_share": Reading("share", _largest, _largest),
    "throttled_share": Reading("share", _largest, _largest),
    "retries": Reading("trials", _sum, _sum),
    "final_loss": Reading("loss", _median),
    "updates": Reading("updates", _median),
    "skipped_updates": Reading("updates", _largest, _largest),
    "timed_seconds": Reading("s", _sum, _sum),
    "setup_seconds": Reading("s", _median),
    "compile_seconds": Reading("s", _first, _median),  # a run's later trials find the cache warm
    "epoch_share": Reading("share", _median),
    "epoch_start_seconds": Reading("s", _median),
    "first_epoch_samples_per_second": Reading("1/s", _median),
    "epoch_samples": Reading("samples", _median),
    "batch_size_used": Reading("samples", _median),
    "devices_used": Reading("devices", _median),
    "threads": Reading("threads", _median),
    "between_share": Reading("share", _median),
    "operators_per_step": Reading("operators", _median),
    "flops_per_step": Reading("FLOPs", _median),
    "waits_per_step": Reading("waits", _median),
    "timed": _detail("text"),
    "kept_setup_seconds": _detail("s"),
    "fork_saved_seconds": _detail("s"),
    "flops_per_sample": Reading("FLOPs", _median, column=False),
    "tokens_per_sample": Reading("tokens", _median, column=False),
    "timed_samples": Reading("samples", _median, column=False),
    "sensor_cores": Reading("cores", _median, column=False),
    "checked": Reading("yes or no", _known(min), _known(min), column=False),
    "check": Reading("text", _first, _first, column=False),
    "disturbed": Reading("yes or no", _largest, _largest, column=False),
    "disturbance": Reading("text", _first, _first, column=False),
    "other_gpu_process_names": Reading("names", _union, _union, column=False),
    "throttling": Reading("reasons", _union, _union, column=False),
    # The least of each device's times, since a slow device is slow in every trial.
    "solo_step_seconds_each": Reading("s", _least_of_each, _least_of_each, column=False),
    "gpu_utilization_each": _detail("%"),
    "peak_memory_bytes_each": _detail("B"),
    "scores": _detail("score"),
    "timeline": _detail("series"),
    "imports": _detail("files"),
    "unfit_settings": _detail("settings"),
    "unit": _detail("text"),
    **dict.fromkeys(("missing_sensors", "memory_summary", "start_method"), _detail("text")),
    **dict.fromkeys(("overhead_only", "batch_norm", "repeats_samples"), _detail("yes or no")),
    **dict.fromkeys(("tf32_matmul", "tf32_convolution"), _detail("yes or no")),
}
COLUMNS = tuple(name for name, reading in READINGS.items() if reading.column)


def require_listed(names: Iterable[str]) -> None:
    if unlisted := sorted(set(names) - set(READINGS)):
        raise KeyError(f"{unlisted} must be added to READINGS, which says how they combine.")


def reading_for(name: str, values: Sequence[Any]) -> Reading:
    """Look up a reading. An unknown one, from a later release, combines by median if numeric."""
    return READINGS.get(name) or (Reading("", _median) if are_numbers(values) else _detail(""))


def are_numbers(values: Sequence[Any]) -> bool:
    return all(type(value) in (int, float) for value in values if value is not None)


def rates(readings: Mapping[str, Any], seconds_per_sample: float) -> Readings:
    """Compute FLOPs and tokens per second from the case's time."""
    amounts = {unit: readings.get(f"{unit}_per_sample") for unit in ("flops", "tokens")}
    return {f"{u}_per_second": n / seconds_per_sample if n else None for u, n in amounts.items()}
