"""A machine's measured limits and its score, as a result stores them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from trainsweep.result.fields import get, is_time

MATMUL = "matmul_flops_per_second"
KINDS = {"as_written": "as written", "tuned": "tuned"}
_NUMBERS = (
    *("memory_bytes_per_second", "host_to_device_bytes_per_second", "all_reduce_bytes_per_second"),
    *("launch_seconds", "core_loops_per_second", "core_images_per_second", "cores"),
)
_OF_A_GPU = (
    *("pcie_lanes", "pcie_most_lanes", "pcie_generation", "pcie_latest_generation"),
    *("power_limit_watts", "default_power_limit_watts"),
)
_SERIES = ("flops_per_second", "temperature_celsius", "power_watts")


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float | None = None
    high: float | None = None

    def is_above(self, other: "Estimate") -> bool:
        """Beyond the noise of both."""
        return bool(self.low and other.high and self.low > other.high)

    def times(self, factor: float) -> "Estimate":
        return Estimate(
            self.value * factor, self.low and self.low * factor, self.high and self.high * factor
        )


@dataclass(frozen=True)
class Score:
    suite: str
    as_written: Estimate
    tuned: Estimate


def checked_limits(stored: dict[str, Any]) -> dict[str, Any]:
    """With every key. What is missing, or no positive number, is None."""
    return {
        MATMUL: {key: own for key, own in get(stored, MATMUL, dict, {}).items() if is_time(own)},
        **{key: _number(stored.get(key)) for key in _NUMBERS},
        "gpus": [
            {
                "name": get(gpu, "name", str),
                "precision": get(gpu, "precision", str),
                "throttling": [
                    [*map(str, own)]
                    for own in get(gpu, "throttling", list, [])
                    if isinstance(own, list)
                ],
                **{key: list(filter(is_time, get(gpu, key, list, []))) for key in _SERIES},
                **{key: _number(gpu.get(key)) for key in _OF_A_GPU},
            }
            for gpu in get(stored, "gpus", list, [])
        ],
    }


def pooled_limits(runs: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The best of each, as within one run, and the GPUs under load from the last that has them."""
    rates = sorted(
        (pair for run in runs for pair in run.get(MATMUL, {}).items()), key=itemgetter(1)
    )
    found: dict[str, Any] = {MATMUL: dict(sorted(dict(rates).items()))}
    for key in _NUMBERS:
        best = min if key == "launch_seconds" else max
        found[key] = best((run[key] for run in runs if run.get(key)), default=None)
    return found | {"gpus": next((run["gpus"] for run in runs[::-1] if run.get("gpus")), [])}


def _number(value: Any) -> float | None:
    return value if is_time(value) else None


def matmul_share(
    limits: Mapping[str, Any], amp: str, readings: Mapping[str, Any], *, on_gpu: bool
) -> float | None:
    """A case's FLOP/s over what its devices multiply at most, in the case's own precision."""
    # On a GPU, convolutions use TF32 unless that is turned off.
    convolves = readings.get("tf32_convolution") and "cudnn_benchmark" not in (
        readings.get("unfit_settings") or ()
    )
    rates = limits.get(MATMUL, {})
    is_tf32 = (readings.get("tf32_matmul") or convolves) and "tf32" in rates
    limit = rates.get(amp if amp != "off" else "tf32" if is_tf32 else "fp32")
    devices = readings.get("devices_used") or 1 if on_gpu else 1
    flops = readings.get("flops_per_second")
    return flops / (limit * devices) if flops and limit else None
