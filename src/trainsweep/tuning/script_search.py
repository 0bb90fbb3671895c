"""A script's search: the likeliest gains together first, and then apart as far as time allows.

Its trials are few and lie seconds apart on a machine that drifts, so close calls get a second look.
"""

from dataclasses import replace
from statistics import geometric_mean

from trainsweep.optimizations.records import Changes, Stage
from trainsweep.plan.axes import Change
from trainsweep.plan.settings import AXES
from trainsweep.run.command_target import CommandTarget
from trainsweep.tuning.probe import Probe
from trainsweep.tuning.search import Search, with_move

_CLOSE = 1.8  # two single trials of one case have been this far apart
_CLEAR_LEAD = 1.15
_STARVED = 0.1  # the share of the time spent waiting, from which on the ceiling is of interest


class ScriptSearch(Search):
    def run(self) -> Probe:
        best = self.baseline
        for grid in self.trials.plan.scenario.grids:  # the values that the user gave
            for move in ({key: value} for key, values in grid.items() for value in values):
                best = self._better(best, move) or best
        best = self._together(best)
        if (best.trial.readings.get("data_wait_share") or 0) > _STARVED:
            self._measure_ceiling()
        best = self._climb(self._take_apart(best), Stage.FIRST, Stage.USUAL)
        return self._learn_otherwise(self._climb(best, Stage.SLOW_TO_START))

    def likeliest(self, start: Probe) -> Changes:
        """The first choice of each move, with just one way of getting the data."""
        found: Changes = {}
        for option, *_ in self._moves(start, Stage.FIRST, Stage.USUAL):
            is_fed = any(AXES[key].feeds for key in found)
            if not (is_fed and AXES[next(iter(option))].feeds):
                found = with_move(option, found)
        return found

    def _together(self, start: Probe) -> Probe:
        """What does not take effect is left out, and the rest is tried again."""
        while (changes := self.likeliest(start)) and self.trials.is_new(start.changes | changes):
            if better := self._better(start, changes):
                return better
            tried = self.trials.probes.get(self.trials.case(start.changes | changes).id)
            if tried is None or tried.trial.status != "skipped":
                break
            if (key := str(tried.trial.reason).partition(" ")[0]) in changes:
                self.refused.append({(key, changes[key])})
        return start

    def _take_apart(self, best: Probe) -> Probe:
        """A change of speed alone stays unless it is seen to cost. Others must be seen to pay."""
        best = self._without_idle(best)
        untold = [key for key in best.changes if key in AXES and key not in self.without]
        for key in sorted(untold, key=lambda k: (AXES[k].changes is Change.SPEED, AXES[k].feeds)):
            rest = {other: value for other, value in best.changes.items() if other != key}
            if (
                key not in best.changes
                or (probe := self.trials.probe(rest, best, may_gain=False)) is None
            ):
                continue
            seen = probe if self._beats(best, probe) else self._looked_again(probe, best)
            is_sure = seen is not probe or not self._is_close(probe, best)
            if self._beats(best, seen):
                self.without[key] = seen, best
            elif AXES[key].changes is not Change.SPEED or (is_sure and self._beats(seen, best)):
                best = self._without_idle(seen)
        return best

    def _beats(self, probe: Probe, other: Probe) -> bool:
        """A lead that may be noise is not worth a set-up that the script's epochs do not repay."""
        target = self.trials.target
        epochs = target.observed.epochs if isinstance(target, CommandTarget) else None
        is_slight = probe.cost < other.cost < _CLEAR_LEAD * probe.cost
        is_unpaid = is_slight and self._valid(other) and probe.seconds_lost(other, epochs)
        return not is_unpaid and super()._beats(probe, other)

    def _looked_again(self, probe: Probe, best: Probe) -> Probe:
        if best.case == self.baseline.case and best.cost > _CLEAR_LEAD * probe.cost:
            return probe  # the fresh trials will judge that
        if not self._is_close(probe, best) or not (again := self.trials.again([best, probe])):
            return probe
        # On the scale of the best's first trial, since the machine may have drifted since.
        seconds = geometric_mean([probe.cost, best.cost * again[1] / again[0]])
        return replace(probe, trial=replace(probe.trial, seconds_per_sample=seconds))

    def _is_close(self, one: Probe, other: Probe) -> bool:
        are_valid = self._valid(one) and self._valid(other)
        return are_valid and max(one.cost, other.cost) < _CLOSE * min(one.cost, other.cost)
