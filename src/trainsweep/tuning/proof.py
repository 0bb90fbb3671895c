"""Fresh trials after the search, which show whether a gain is more than the search's luck."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from trainsweep.analysis.reliability import is_unsteady
from trainsweep.analysis.statistics import Ratio, speedup
from trainsweep.result.journal import Trial
from trainsweep.tuning.budget import CONFIRMATIONS, MOST_ROUNDS_OF_A_SCRIPT
from trainsweep.tuning.probe import Probe
from trainsweep.tuning.search import GAIN, Search

_MOST_ROUNDS = 5
_BEYOND_DOUBT = 0.002  # a p-value so low that stopping at it adds next to no false gains


@dataclass
class Finalist:
    """A case that came out of the search, and the fresh trials that confirm it."""

    probe: Probe
    trials: list[Trial] = field(default_factory=list)
    costs: list[float] = field(default_factory=list)

    def gain(self, baseline: "Finalist") -> Ratio | None:
        both = [*self.costs, *baseline.costs]
        if min(len(self.costs), len(baseline.costs)) < 2 or not all(map(math.isfinite, both)):
            return None
        return speedup(self.costs, baseline.costs, paired=True)

    @property
    def doubt(self) -> str | None:
        """Why its fresh trials cannot be trusted, as a clause."""
        for trial in self.trials:
            if trial.readings.get("disturbed"):
                return f"its trials were disturbed, as {trial.readings['disturbance']}"
        seconds = [trial.seconds_per_sample for trial in self.trials if trial.seconds_per_sample]
        return "its trials were too unsteady to rank" if is_unsteady(seconds) else None

    def beats(self, baseline: "Finalist") -> bool:
        gain = self.gain(baseline)
        return gain is not None and gain.differs and gain.value > GAIN


def confirm(search: Search, finalists: Sequence[Finalist]) -> None:
    """Run fresh trials of the finalists in turn. Time ends them, or a gain beyond doubt."""
    trials, probes = search.trials, [finalist.probe for finalist in finalists]
    most = MOST_ROUNDS_OF_A_SCRIPT if trials.target.is_script else _MOST_ROUNDS
    for number in range(1, 1 + most):
        if not (found := trials.confirm(probes, number)):
            return
        for finalist, trial in zip(finalists, found, strict=True):
            probe, epochs = finalist.probe, 1.0
            if search.target is not None and probe.learns_otherwise:
                epochs = search.epochs_to_target(probe, int(2 * probe.epochs + 1), number)
                if trials.seconds_left() <= 0:
                    return
            trials.record(probe.case, trial)
            finalist.trials.append(trial)
            finalist.costs.append((trial.seconds_per_sample or math.inf) * epochs)
        gain = finalists[-1].gain(finalists[0]) if trials.target.is_script else None
        if (
            number >= CONFIRMATIONS
            and gain
            and gain.differs
            and (gain.p_value or 0) < _BEYOND_DOUBT
        ):
            return
