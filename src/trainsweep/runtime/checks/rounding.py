"""Whether two trainings' first updates are further apart than their precision explains."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainsweep.runtime.checks.finding import CannotTell, Differs

# By precision: the relative error of one operation, and how far apart the weights' movements and
# the losses may be without a closer look. Convolutions on a GPU use TF32 by default.
_PRECISIONS = {
    "fp32": (2**-20, 0.02, 0.01),
    "fp16": (2**-10, 0.1, 0.03),
    "bf16": (2**-8, 0.25, 0.1),
}
_CLOSER_LOOK = 3.0  # times what rounding alone does to the baseline
_CHAOTIC = 0.1  # how far rounding alone moves the weights of a training that amplifies it
_SUMMED_ERROR = 2**-17  # what a long sum in fp32 can be off by
LAYOUT_OR_DTYPE = "Look for code that depends on the dtype or the memory layout."


@dataclass(frozen=True)
class Trained:
    losses: list[float]
    moved: NDArray[Any]
    """How far each weight moved."""
    is_random: bool

    def apart_from(self, other: Trained) -> tuple[float, float]:
        """The relative distance of the weights' movements, and that of the losses."""
        if self.moved.shape != other.moved.shape:
            raise Differs("It trains other parameters than the baseline. Build one model for both.")
        scale = sum(map(abs, other.losses)) / len(other.losses) or 1
        losses = max(abs(a - b) for a, b in zip(self.losses, other.losses)) / scale
        weights = _norm(self.moved - other.moved) / max(_norm(other.moved), 1e-30)
        return (weights, losses) if math.isfinite(weights + losses) else (math.inf, math.inf)


def _norm(values: NDArray[Any]) -> float:
    return float(np.sqrt(np.square(values).sum(dtype=np.float64)))


def precision_of(modes: set[str], *, on_gpu: bool) -> str:
    """The coarsest of these values of `amp`."""
    return "bf16" if "bf16" in modes else "fp16" if "fp16" in modes or on_gpu else "fp32"


def is_close(found: Trained, wanted: Trained, precision: str) -> bool:
    """Whether they need no closer look."""
    return _within(found.apart_from(wanted), list(_PRECISIONS[precision][1:]))


def require_alike(
    found: Trained,
    wanted: Trained,
    control: Callable[[float], Trained],
    precision: str,
    remedy: str,
) -> bool:
    """Raise `Differs` if they are too far apart. Returns whether that took a closer look.

    `control` trains the baseline from weights that are off by this relative error. Raises
    `CannotTell` where rounding may or may not be the cause.
    """
    error, *limits = _PRECISIONS[precision]
    apart = found.apart_from(wanted)
    if _within(apart, limits):
        return False
    # Some networks amplify rounding. How much shows if the baseline starts a rounding error away.
    limits = _widened(limits, control(error).apart_from(wanted))
    if _within(apart, limits):
        return True
    # So small an error grows only if it happens to flip a ReLU or an update's sign.
    if error < _SUMMED_ERROR:
        limits = _widened(limits, control(_SUMMED_ERROR).apart_from(wanted))
        if _within(apart, limits):
            raise CannotTell(
                f"its weights move {apart[0]:.0%} differently, but this training amplifies"
                " rounding enough to do that"
            )
    losses = f" Its loss is up to {apart[1]:.0%} away." if apart[1] > limits[1] else ""
    raise Differs(
        f"After {len(found.losses)} updates on the same samples, its weights have moved"
        f" {apart[0]:.0%} differently from the baseline's, where rounding explains"
        f" {limits[0]:.0%}.{losses} {remedy}"
    )


def _within(apart: tuple[float, float], limits: list[float]) -> bool:
    return all(gap <= limit for gap, limit in zip(apart, limits))


def _widened(limits: list[float], amplified: tuple[float, float]) -> list[float]:
    """The limits for the weights and the losses, given how far a control has strayed."""
    weights, losses = (max(a, _CLOSER_LOOK * b) for a, b in zip(limits, amplified))
    # One control's loss can stay close by luck, while its weights have gone their own way.
    return [weights, max(losses, amplified[0] if amplified[0] > _CHAOTIC else 0)]
