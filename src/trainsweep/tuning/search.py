"""The search: follow the bottleneck, then drop each change that adds nothing."""

import math
from dataclasses import dataclass, field, replace
from statistics import fmean

from trainsweep.analysis.ranking import changed
from trainsweep.optimizations import BY_SETTING, OPTIMIZATIONS
from trainsweep.optimizations.records import Changes, Stage
from trainsweep.optimizations.reuse_batch import CEILING
from trainsweep.plan.axes import Change
from trainsweep.plan.next_steps import moves
from trainsweep.plan.settings import AXES
from trainsweep.process.jobs import Failure
from trainsweep.process.tasks import Learn
from trainsweep.tuning.budget import FLAGS, Probe, ResourceLimits, TrialBudget

GAIN = 1.03
"""Closer than this, two single trials count as equally fast."""
_LESS_CPU = 0.8
_NARROW_LOSS = 1.35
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

    def run(self) -> Probe:
        if not self.trials.plan.skip_reason(self.trials.case(CEILING)):
            self.ceiling = self.trials.probe(dict(CEILING), self.baseline)
        best = self.baseline
        for grid in self.trials.plan.scenario.grids:  # the values that the user gave a command
            for move in ({key: value} for key, values in grid.items() for value in values):
                best = self._better(best, move) or best
        best = self._prune(self._climb(best, Stage.FIRST, Stage.USUAL))
        if self.trials.target.is_script:
            best = self._second_look(best)
        return self._learn_otherwise(self._climb(best, Stage.SLOW_TO_START))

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
                merged = best.changes | changes
                best = self._better(best, changes) or best
                known = self.trials.probes.get(self.trials.case(merged).id)
                if known is not None and self._valid(known):
                    break

    def _better(self, best: Probe, move: Changes) -> Probe | None:
        changes = best.changes | move
        probe = self.trials.probe(changes, best) if self.trials.is_new(changes) else None
        if probe is None or not self._beats(probe, best):
            return None
        # Checked now, or the search would go on to build on a case that cannot be advised.
        if self.trials.check(probe).get("checked") is False:
            return None
        if len(added := changed(probe.settings, best.settings)) == 1:
            self.without[next(iter(added))] = best, probe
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

    def _second_look(self, best: Probe) -> Probe:
        """Measure the changes that only just lost again, beside the best.

        A command's trials lie many seconds apart, and a shared machine drifts in that time.
        """
        for key in (kind.setting for kind in OPTIMIZATIONS if kind.gains_little):
            lost = [
                probe
                for probe in self.trials.probes.values()
                if probe.changes.get(key) and not best.settings[key] and self._valid(probe)
                if _data_path(probe) == _data_path(best)
                if probe.cost < _NARROW_LOSS * best.cost
            ]
            if not lost or (rival := self.trials.probe(best.changes | {key: True}, best)) is None:
                continue
            usable = self._valid(rival) and rival.excess(self.limits) <= best.excess(self.limits)
            # In this order, a steady drift favours neither.
            seconds = self.trials.again([best, rival, rival, best]) if usable else None
            if seconds is None:
                continue
            old, new = (
                replace(probe, trial=replace(probe.trial, seconds_per_sample=fmean(own)))
                for probe, own in ((best, seconds[::3]), (rival, seconds[1:3]))
            )
            if self._beats(new, old) and self.trials.check(rival).get("checked") is not False:
                best, self.without[key] = new, (old, new)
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


def _data_path(probe: Probe) -> list[object]:
    return [probe.settings[key] for key in _DATA_PATH]
