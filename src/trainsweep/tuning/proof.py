"""Checks after the search: that the winner trains the same, and that its gain is not luck."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from trainsweep.analysis.statistics import Ratio, speedup
from trainsweep.plan.axes import Change
from trainsweep.plan.settings import axes_that_change
from trainsweep.process.jobs import Failure
from trainsweep.process.tasks import FirstLosses, Losses
from trainsweep.result.journal import Trial
from trainsweep.tuning.budget import CONFIRMATIONS, Probe
from trainsweep.tuning.search import GAIN, Search

CURVE_STEPS = 10
_TOLERANCE = {False: 0.02, True: 0.10}  # by whether precision changed; of the baseline's mean loss
_MOST_CONFIRMATIONS = 5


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
        return speedup(self.costs, baseline.costs)

    def beats(self, baseline: "Finalist") -> bool:
        gain = self.gain(baseline)
        return gain is not None and gain.differs and gain.value > GAIN


def check_curve(search: Search, probe: Probe) -> tuple[bool, str]:
    """Compare a case's first losses with the baseline's. Returns whether it passes, and why."""
    trials, baseline = search.trials, search.baseline
    if probe.settings["batch_size"] != baseline.settings["batch_size"]:
        return True, "With another batch size, the loss curves cannot be compared step by step."
    task = FirstLosses(CURVE_STEPS)
    if isinstance(wanted := trials.ask(baseline.case, task), Failure):
        return False, f"Its loss curve could not be checked: {wanted.reason}"
    if wanted.random:
        return True, "The workload draws random numbers, so its loss curves were not compared."
    if isinstance(found := trials.ask(probe.case, task), Failure):
        return False, f"Its loss curve could not be checked: {found.reason}"
    precision = axes_that_change(Change.PRECISION)
    tolerance = _TOLERANCE[any(probe.settings[key] != baseline.settings[key] for key in precision)]
    if (gap := curve_gap(found.losses, wanted.losses)) > tolerance:
        again = trials.ask(baseline.case, task)
        if isinstance(again, Losses) and curve_gap(again.losses, wanted.losses) > tolerance / 2:
            return True, "The baseline's own loss varies from run to run, so none was compared."
    return gap <= tolerance, (
        f"Over {CURVE_STEPS} steps, its loss is at most {gap:.2%} from the baseline's"
        f" (tolerance: {tolerance:.0%} of the mean loss)."
    )


def curve_gap(found: Sequence[float], wanted: Sequence[float]) -> float:
    scale = sum(map(abs, wanted)) / len(wanted) or 1
    gaps = [abs(a - b) / scale for a, b in zip(found, wanted, strict=False)]
    return max(gaps) if len(found) == len(wanted) and all(map(math.isfinite, gaps)) else math.inf


def confirm(search: Search, finalists: Sequence[Finalist]) -> None:
    """Run fresh trials of the finalists in turn. Their number is fixed before any is seen."""
    trials = search.trials
    rounds = int(trials.seconds_left() / sum(finalist.probe.duration for finalist in finalists))
    for number in range(min(max(rounds, CONFIRMATIONS), _MOST_CONFIRMATIONS)):
        for finalist in finalists:
            probe = finalist.probe
            trial = trials.confirm(probe, number + 1)
            if trial is None or (trial.status == "timeout" and trials.seconds_left() <= 0):
                return
            epochs = 1.0
            other_batch = "batch_size" in probe.changes and finalist is not finalists[0]
            if search.target is not None and other_batch:
                epochs = search.epochs_to_target(probe, int(2 * probe.epochs + 1), number + 1)
                if trials.seconds_left() <= 0:
                    return
            trials.record(probe.case, trial)
            finalist.trials.append(trial)
            finalist.costs.append((trial.seconds_per_sample or math.inf) * epochs)
