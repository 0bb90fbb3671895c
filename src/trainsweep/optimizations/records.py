"""What optimisations are told, and what they answer, when they advise."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

Changes = dict[str, Any]
"""Values by setting."""


@dataclass(frozen=True)
class Situation:
    """A training as it now runs."""

    settings: Mapping[str, Any]
    readings: Mapping[str, Any]
    bottleneck: str | None
    evidence: Mapping[str, Any]
    """By setting: what `detect` found, or False where it does not apply. Missing if unknown."""
    gpus: int
    has_bf16: bool
    """Whether the device computes in bf16, and does not only emulate it."""
    cores: int
    headroom: float
    """How many times faster the same settings would be if data cost nothing."""
    too_much_cpu: bool = False

    @property
    def wait_share(self) -> float:
        return self.readings.get("data_wait_share") or 0

    @property
    def loader_matters(self) -> bool:
        """On a GPU it always may, since its copies wait for the device."""
        return bool(self.gpus) or self.wait_share >= 0.03


class Stage(IntEnum):
    """When a move's turn comes."""

    FIRST = 0
    USUAL = 1
    SLOW_TO_START = 2
    OTHER_TRAINING = 3


@dataclass(frozen=True)
class Move:
    """A change worth trying, followed by fallbacks in case it cannot run.

    Each option has its optimisation's own setting first, then those that pay along with it.
    """

    options: list[Changes]
    caveat: str = ""
    stage: Stage = Stage.USUAL


@dataclass(frozen=True)
class Script:
    """The script that an edit is for."""

    framework: str | None
    """`transformers`, `lightning` or `accelerate`, if the script has a call that configures it."""
    evidence: Mapping[str, Any]
    on_gpu: bool
    builds_optimizer: bool = True
    """Whether its own code does, and not its framework."""
    is_sketch: bool = False
    """Whether a workload was measured, so that the script is one that the user may write."""


@dataclass(frozen=True)
class Edit:
    """Keywords for a call in the script, or code to add."""

    place: str
    """Keywords go to the `loader`, the `optimizer` or the `framework`. Code goes before the
    training (`setup`), after the `optimizer`, in place of the `loader`, in the `step`, or
    at a `line` of its own."""
    keywords: Mapping[str, Any] = field(default_factory=dict)
    code: str = ""
    at: Sequence[Any] | None = None
    title: str = ""
    """These two are for a `line`: its file and number, and what to do there."""


@dataclass(frozen=True)
class Waste:
    """Work that a script need not do."""

    kind: str
    text: str
    """What it is, with its size, as a sentence without its full stop."""
    cure: str
    """What to do about it, as a clause."""
    place: Sequence[Any] | None
    """The user's file and line."""
    share: float | None
    """Of the time, where that can be seen."""
    phases: Sequence[str] = ()
    """Those whose lines it slows."""
    code: str = ""
    """An example of the cure."""
    is_removable: bool = True
    """Whether its setting can take it out of a trial."""
    optimizers: Sequence[int] = ()
    """For a backward pass: those that use its gradients, in the order that they were built."""


def waste_in(evidence: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Each `Waste` in a training's evidence, with its `setting`. The largest comes first."""
    lists = ((key, own.get("waste", ())) for key, own in evidence.items() if isinstance(own, dict))
    found = [{**waste, "setting": setting} for setting, own in lists for waste in own]
    return sorted(found, key=lambda waste: -(waste["share"] or 0.5))
