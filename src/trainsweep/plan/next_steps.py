"""The one ranking of what to try next, for `tune`, `watch`, `profile` and the reports."""

from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any

from trainsweep.optimizations import OPTIMIZATIONS
from trainsweep.optimizations.records import Changes, Move, Situation
from trainsweep.plan.axes import Change
from trainsweep.plan.cases import spell
from trainsweep.plan.commands import outside_skip_reason
from trainsweep.plan.settings import AXES, DEFAULTS, from_flat, is_idle
from trainsweep.plan.support import Hardware, skip_reason


@dataclass(frozen=True, kw_only=True)
class KnownTraining:
    """What is known of a training, and of where it runs."""

    settings: Mapping[str, Any]
    machine: Mapping[str, Any]
    bottleneck: str | None = None
    readings: Mapping[str, Any] = field(default_factory=dict)
    evidence: Mapping[str, Any] = field(default_factory=dict)
    is_script: bool = False
    refused: Sequence[Set[tuple[str, Any]]] = ()
    """Each holds settings with which it was seen to be skipped, or to train differently."""
    headroom: float = 1.0
    """How many times faster it was measured to be without waiting for data."""
    most_cores: float = float("inf")

    def situation(self) -> Situation:
        hardware, waiting = Hardware.of(self.machine), self.readings.get("data_wait_share") or 0
        native = hardware.capability >= 8 if hardware.gpus else self.machine.get("cpu_bf16")
        return Situation(
            settings=DEFAULTS | {k: v for k, v in self.settings.items() if k in AXES},
            readings=self.readings,
            bottleneck=self.bottleneck,
            evidence=self.evidence,
            gpus=hardware.gpus,
            has_bf16=bool(native),
            cores=int(min(self.machine.get("usable_cores") or 4, max(self.most_cores, 1))),
            headroom=max(self.headroom, 1 / max(1 - waiting, 0.01)),
            too_much_cpu=(self.readings.get("cpu_cores") or 0) > self.most_cores,
        )


def moves(
    training: KnownTraining,
    *,
    helping: str | None = None,
    allowed: Collection[Change] = tuple(Change),
) -> list[Move]:
    """The moves worth trying, best first. With `helping`, only those for that bottleneck or phase.

    None holds what is on already, what this target cannot be given, or what this machine lacks.
    """
    at, found = training.situation(), []
    for kind in sorted(
        OPTIMIZATIONS, key=lambda kind: (at.bottleneck or "input") not in kind.helps
    ):
        if (helping is None or helping in kind.helps) and AXES[kind.setting].changes in allowed:
            for move in kind.suggest(at):
                options = [_usable(option, training, at) for option in move.options]
                if own := [o for n, o in enumerate(options) if o and o not in options[:n]]:
                    found.append(replace(move, options=own))
    return sorted(found, key=lambda move: move.stage)


def _usable(option: Changes, training: KnownTraining, at: Situation) -> Changes:
    """The option without the companions that cannot run. Empty if its own setting cannot."""
    (lead, value), *others = option.items()
    if at.settings[lead] == value:
        return {}
    kept = {lead: value} | {key: own for key, own in others if own == DEFAULTS[key]}
    if not _can_run(kept, training, at):
        return {}
    for key, own in others:
        kept |= {key: own} if _can_run(kept | {key: own}, training, at) else {}
    after = {**at.settings, **kept}
    kept = {k: v for k, v in kept.items() if v != at.settings[k] and not is_idle(k, after)}
    return kept if lead in kept else {}


def _can_run(changes: Changes, training: KnownTraining, at: Situation) -> bool:
    new = {key: value for key, value in changes.items() if value != at.settings[key]}
    after = {**at.settings, **new}
    return not (
        any(at.evidence.get(key) is False for key in new)
        or any(items <= after.items() for items in training.refused)
        or (training.is_script and outside_skip_reason(new))
        or skip_reason(
            from_flat(new if training.is_script else after), Hardware.of(training.machine)
        )
    )


def in_words(move: Move) -> str:
    lead, *others = (spell(key, value) for key, value in move.options[0].items())
    change = AXES[next(iter(move.options[0]))].changes
    caveat = {
        Change.PRECISION: "which changes precision",
        Change.LEARNING: "which changes what is learned",
    }
    words = f"{lead} with {' and '.join(others)}" if others else lead
    return ", ".join(filter(None, [words, move.caveat or caveat.get(change)]))
