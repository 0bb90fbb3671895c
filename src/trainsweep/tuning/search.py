"""The search: follow the bottleneck, then drop each change that adds nothing."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from trainsweep.analysis.ranking import changed
from trainsweep.optimizations import BY_SETTING, OPTIMIZATIONS
from trainsweep.optimizations.records import Changes, Stage
from trainsweep.optimizations.reuse_batch import CEILING
from trainsweep.plan.axes import Change
from trainsweep.plan.next_steps import moves
from trainsweep.plan.settings import AXES
from trainsweep.process.jobs import Failure
from trainsweep.process.tasks import Learn
from trainsweep.tuning.budget import FLAGS, TrialBudget
from trainsweep.tuning.probe import Probe, ResourceLimits

GAIN = 1.03
"""Closer than this, two single trials count as equally fast."""
_LESS_CPU = 0.8
_MOST_EPOCHS = 30
_ALLOWED = {"precision": Change.PRECISION, "batch": Change.LEARNING}
_DATA_PATH = [kind.setting for kind in OPTIMIZATIONS if kind.moves_data]


@dataclass
class Search:
    trials: TrialBudget
    baseline: Probe
    limits: ResourceLimits
    allow: frozenset[str]
    ceiling: Probe | None = None
    target: float | None = None
    """The baseline's score after one epoch, where batches are compared by their time to it."""
    without: dict[str, tuple[Probe, Probe]] = field(default_factory=dict)
    """For each change that was kept: a trial without it, and the same with it."""
    refused: list[set[tuple[str, Any]]] = field(default_factory=list)
    """Settings that were seen not to take effect."""

    def run(self) -> Probe:
        self._measure_ceiling()
        best = self._prune(self._climb(self.baseline, Stage.FIRST, Stage.USUAL))
        return self._learn_otherwise(self._climb(best, Stage.SLOW_TO_START))

    def _measure_ceiling(self) -> None:
        if not self.trials.plan.skip_reason(self.trials.case(CEILING)):
            self.ceiling = self.trials.probe(dict(CEILING), self.baseline, may_gain=False)

    def flags_alone(self, best: Probe) -> Changes:
        """The changes that need no `Trainer`: the winner's flags, and the best loader seen."""
        flags = {key: value for key, value in best.changes.items() if key in FLAGS}
        if self.trials.target.is_script or flags == best.changes:
            return best.changes
        usable = (p for p in self.trials.probes.values() if p.excess(self.limits) == 1)
        plain = [p for p in usable if self._valid(p) and set(p.changes) <= FLAGS]
        loader = min(plain, key=lambda probe: probe.cost, default=self.baseline).changes
        tried = {key for probe in self.trials.probes.values() for key in probe.changes}
        for changes, *_ in self._moves(self.baseline, Stage.USUAL):
            if all(key in FLAGS and AXES[key].feeds for key in changes):
                loader = loader if tried >= set(changes) else loader | changes
                break
        # Compiling or learning anew for this side answer would cost as much as the whole search.
        return {
            key: value
            for key, value in (flags | loader).items()
            if not BY_SETTING[key].first_trial_seconds and AXES[key].changes is not Change.LEARNING
        }

    def runners_up(self, best: Probe) -> list[Probe]:
        """The other cases that beat the baseline in the search, fastest first."""
        alike = (probe for probe in self.trials.probes.values() if not probe.learns_otherwise)
        others = (p for p in alike if p.case != best.case and self._beats(p, self.baseline))
        return sorted(others, key=lambda probe: (probe.excess(self.limits), probe.cost))

    def _valid(self, probe: Probe) -> bool:
        if probe.trial.status != "ok" or probe.is_ceiling or probe.checked is False:
            return False
        repeats = any(p.trial.readings.get("repeats_samples") for p in (probe, self.baseline))
        return not (repeats and any(key in AXES and AXES[key].feeds for key in probe.changes))

    def _moves(self, best: Probe, *stages: Stage) -> list[list[Changes]]:
        training = replace(
            self.trials.training(best),
            headroom=best.cost / self.ceiling.cost if self.ceiling else 1,
            most_cores=self.limits.cores,
            refused=self.refused,
        )
        allowed = [Change.SPEED, *(_ALLOWED[word] for word in self.allow)]
        return [move.options for move in moves(training, allowed=allowed) if move.stage in stages]

    def _climb(self, best: Probe, *stages: Stage) -> Probe:
        tried: list[tuple[list[Changes], object]] = []
        while True:
            # A change that gained nothing gets another chance once the data comes another way.
            feed = _data_path(best)
            move = next((m for m in self._moves(best, *stages) if (m, feed) not in tried), None)
            if move is None:
                return best
            tried.append((move, feed))
            for changes in move:
                merged = with_move(best.changes, changes)
                best = self._better(best, changes) or best
                known = self.trials.probes.get(self.trials.case(merged).id)
                if known is not None and self._valid(known):
                    break

    def _better(self, best: Probe, move: Changes) -> Probe | None:
        changes = with_move(best.changes, move)
        probe = self.trials.probe(changes, best) if self.trials.is_new(changes) else None
        if probe is None:
            return None
        probe = self._looked_again(probe, best)
        if not self._beats(probe, best):
            return None
        # Checked now, or the search would go on to build on a case that cannot be advised.
        if self.trials.check(probe).get("checked") is False:
            return None
        if len(added := changed(probe.settings, best.settings)) == 1:
            self.without[next(iter(added))] = best, probe
        return probe

    def _looked_again(self, probe: Probe, best: Probe) -> Probe:
        """The probe, as it is to be compared with the best."""
        return probe

    def _beats(self, probe: Probe, other: Probe) -> bool:
        """Whether `probe` is better: first by the limits, then by speed, then by CPU load."""
        if not self._valid(probe) or not self._valid(other):
            return self._valid(probe)
        excess = probe.excess(self.limits), other.excess(self.limits)
        if min(excess) == 1 < max(excess) or max(excess) > GAIN * min(excess):
            return excess[0] < excess[1]
        if max(probe.cost, other.cost) > GAIN * min(probe.cost, other.cost):
            return probe.cost < other.cost
        return probe.cores < _LESS_CPU * other.cores

    def _prune(self, best: Probe) -> Probe:
        best = self._without_idle(best)
        # Those never tried alone come first, in case the budget runs out.
        for key in sorted(best.changes, key=lambda key: key in self.without):
            rest = {other: value for other, value in best.changes.items() if other != key}
            probe = self.trials.probe(rest, best) if key in best.changes else None
            if probe is None:
                continue
            quicker_start = probe.setup_seconds > 2 * best.setup_seconds + 1
            if self._beats(best, probe) or (quicker_start and not self._beats(probe, best)):
                self.without[key] = probe, best
            else:
                best = self._without_idle(probe)
        return best

    def _without_idle(self, probe: Probe) -> Probe:
        """The probe with only those of its changes that have an effect."""
        made = changed(probe.settings, self.baseline.settings)
        return replace(probe, changes={key: made[key] for key in made if key in probe.changes})

    def _learn_otherwise(self, best: Probe) -> Probe:
        start = best
        while found := self._moves(best, Stage.OTHER_TRAINING):
            move = found[0][0]
            possible = not self.trials.plan.skip_reason(self.trials.case(best.changes | move))
            probe = self.trials.probe(best.changes | move, best) if possible else None
            if probe is None or not self._beats(probe, replace(best, epochs=1)):
                break
            if self.trials.facts.has_score and self.trials.facts.has_epochs:
                # More epochs than this could not win, so there is no need to run them.
                most = min(int(best.cost / probe.cost), _MOST_EPOCHS)
                probe = replace(probe, epochs=self.epochs_to_target(probe, most, seed=0))
            if not self._beats(probe, best):
                break
            best, self.without[next(iter(move))] = probe, (start, probe)
        return best

    def epochs_to_target(self, probe: Probe, most: int, seed: int) -> float:
        if self.target is None:
            first = self.trials.ask(self.baseline.case, Learn(math.nan, max_epochs=1))
            if isinstance(first, Failure):
                return math.inf
            self.target = first.scores[0]
        learned = self.trials.ask(probe.case, Learn(self.target, most), seed)
        return math.inf if isinstance(learned, Failure) else learned.epochs or math.inf


def with_move(changes: Changes, move: Changes) -> Changes:
    """The move takes the place of any change that does not work together with it."""
    pairs = [{kind.setting, rival} for kind in OPTIMIZATIONS for rival in kind.rivals]
    return {
        key: value
        for key, value in changes.items()
        if not any({key, new} in pairs for new in move if move[new])
    } | move


def _data_path(probe: Probe) -> list[object]:
    return [probe.settings[key] for key in _DATA_PATH]
