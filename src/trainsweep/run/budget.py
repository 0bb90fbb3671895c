"""Which case gets the next trial, and which are left out, in a run that has a budget of seconds.

Cases are measured pass by pass. Within a pass they go in order of priority, and a case gets its
trial only if there is time to bring it, and all that come before it, to `LEAST_TRIALS`. Time that
is left after that goes to the cases whose answer is still open.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, median, median_low

from trainsweep.analysis.gaps import sample_of
from trainsweep.analysis.ranking import WORTHWHILE_GAIN, changed
from trainsweep.analysis.statistics import LEAST_TRIALS, times
from trainsweep.optimizations import BY_SETTING
from trainsweep.plan.axes import Change
from trainsweep.plan.cases import Case
from trainsweep.plan.settings import AXES, to_flat
from trainsweep.plan.workloads import WorkloadRef
from trainsweep.result.journal import Trial

_FEWEST_FOR_AN_INTERVAL = 2
_FAR_SLOWER = 8.0  # times the baseline's slowest trial
_LEAST_PATIENCE = 10  # for the likely best's first trial, in the times of other trials
_MARGIN = 1.1  # on the time that trials are expected to take
_BESIDE_TRAINING_SECONDS = 0.4  # of a trial, to fork it and take its readings
_CLEAR_ERRORS = 4.0  # a gap of this many standard errors is settled
_SMALL_ERROR = 0.02  # and so is any gap with this standard error


@dataclass(frozen=True)
class Turn:
    left_out: Mapping[Case, str] = field(default_factory=dict)
    """The cases to give up first, each with the reason."""
    case: Case | None = None
    """The case to measure. None if the run is over."""
    seconds: float = math.inf
    """The most that its trial may take."""


def expected_seconds(trials: Sequence[Trial]) -> float:
    """How long a case's next trial will take. Its first also compiled, probed and checked."""
    parts = [trials[0].readings.get(name) for name in ("setup_seconds", "timed_seconds")]
    known = sum(filter(None, parts)) + _BESIDE_TRAINING_SECONDS if all(parts) else math.inf
    first = min(known, trials[0].wall_seconds)
    return float(median_low([first, *(trial.wall_seconds for trial in trials[1:])]))


class Schedule:
    """Decides from the trials so far and the time left alone, so that a run can be resumed."""

    def __init__(
        self,
        cases: Sequence[Case],
        baselines: Mapping[WorkloadRef, Case],
        trials: Mapping[str, Sequence[Trial]],
        most_trials: int,
    ) -> None:
        """`trials` has each case's trials by its id, and the caller keeps it up to date."""
        self._cases, self._trials, self._most = cases, trials, most_trials
        self._least = min(LEAST_TRIALS, most_trials)
        self._workloads = list(baselines)
        by_id = {case.id: case for case in cases}
        self._baseline: dict[str, Case | None] = {}
        self._changes: dict[str, list[str]] = {}
        for case in cases:
            own = baselines[case.workload]
            if not case.workload.command:  # with other `args`, it is another workload
                own = replace(own, settings=replace(own.settings, args=case.settings.args))
            self._baseline[case.id] = by_id.get(own.id)
            self._changes[case.id] = list(changed(to_flat(case.settings), to_flat(own.settings)))

    def next_step(self, seconds_left: float) -> Turn:
        running = [c for c in self._cases if all(t.status == "ok" for t in self._trials[c.id])]
        left_out = {
            case: f"It is far slower than the baseline.{self._rough_figure(case)}"
            for case in running
            if (own := self._times(case)[:1]) and own[0] > self.far_slower_from(case)
            if len(self._times(case)) == 1 < self._least
        }
        order = self._by_priority([case for case in running if case not in left_out])
        step = self._towards_least(order, seconds_left)
        if step.case is None:
            kept = [case for case in order if case not in step.left_out]
            step = replace(self._beyond_least(kept, seconds_left), left_out=step.left_out)
        return replace(step, left_out={**left_out, **step.left_out})

    def far_slower_from(self, case: Case) -> float:
        """The seconds for a sample at which one trial of the case is enough to give it up."""
        baseline = self._baseline[case.id]
        known = self._times(baseline) if baseline and self._changes[case.id] else []
        return _FAR_SLOWER * max(known, default=math.inf)

    def after_stop(self, case: Case, seconds: float) -> str | None:
        """Why the case is left out, now that a trial overran. None if it has trials enough."""
        if len(self._times(case)) >= self._least:
            return None
        cause = (
            f"A trial was stopped after {seconds:.0f} s to keep the budget: it is slow, or hangs."
        )
        return cause + self._rough_figure(case)

    def _towards_least(self, order: Sequence[Case], seconds_left: float) -> Turn:
        """The next trial of a case that has too few.

        Each workload's first two cases are its answer. They get two trials whatever the time.
        """
        each = ([case for case in order if case.workload == own] for own in self._workloads)
        chief = {case.id for cases in each for case in cases[:2]}
        order = sorted(order, key=lambda case: case.id not in chief)
        costs, left_out = self._costs(order), dict[Case, str]()
        for number in range(self._least):
            reserved = 0.0
            for case in order:
                count, cost = len(self._trials[case.id]), costs[case.id]
                needed = 0 if case in left_out else max(self._least - count, 0) * cost
                due = count == number and needed
                if due and case.id in chief and (count or not self._changes[case.id]):
                    if count < _FEWEST_FOR_AN_INTERVAL or cost <= seconds_left:
                        return Turn(left_out, case)
                elif due and case.id in chief and (seconds_left > 0 or not self._has_stopped_one()):
                    return Turn(left_out, case, max(seconds_left / 2, _LEAST_PATIENCE * cost))
                elif due and reserved + needed <= seconds_left:
                    return Turn(left_out, case, seconds_left - reserved - (needed - cost))
                elif due:
                    reason = f"The budget had no time for {self._least} trials of it."
                    left_out[case], needed = reason + self._rough_figure(case), 0
                reserved += needed
        return Turn(left_out)

    def _has_stopped_one(self) -> bool:
        trials = (trial for case in self._cases for trial in self._trials[case.id])
        return any(trial.status == "not_run" and trial.wall_seconds for trial in trials)

    def _beyond_least(self, order: Sequence[Case], seconds_left: float) -> Turn:
        """The next trial of an open case, or of its baseline, which has one in each such pass."""
        costs = self._costs(order)
        for number in range(self._least, self._most):
            for case in self._open([c for c in order if len(self._times(c)) >= number], number):
                due = [c for c in (self._baseline[case.id], case) if c and c.id in costs]
                due = [c for c in due if len(self._times(c)) == number]
                if case in due and sum(costs[c.id] for c in due) <= seconds_left:
                    return Turn({}, due[0], seconds_left)
        return Turn()

    def _open(self, cases: Sequence[Case], count: int) -> list[Case]:
        """The cases whose first trials leave their gap to the baseline, or to the best, open.

        The noise is taken as no less than that of all cases together. A case that stopped because
        its own trials agreed by luck would get too narrow an interval.
        """
        samples = {case.id: sample_of(tuple(self._times(case)[:count])) for case in cases}
        usual = fmean(sample.variance for sample in samples.values()) if samples else 0.0

        def is_open(one: Case, other: Case | None) -> bool:
            if other is None or other.id == one.id or other.id not in samples:
                return False
            pair = samples[one.id], samples[other.id]
            error = math.sqrt(max(sum(side.variance for side in pair), 2 * usual) / count)
            return error > _SMALL_ERROR and abs(pair[0].mean - pair[1].mean) < _CLEAR_ERRORS * error

        found = {case.id for case in cases if is_open(case, self._baseline[case.id])}
        for group in self._groups(cases):
            rivals = [case for case in group if self._changes[case.id] and self._is_safe(case)]
            best = min(rivals, key=lambda case: samples[case.id].mean, default=None)
            found |= {c.id for case in rivals if best and is_open(case, best) for c in (case, best)}
        return [case for case in cases if case.id in found]

    def _by_priority(self, cases: Sequence[Case]) -> list[Case]:
        """Each baseline and its best case; the likely gains; the untried; the rest."""
        gains = {case.id: self._gain(case) for case in cases}

        def promise(case: Case) -> tuple[float, ...]:
            if gain := gains[case.id]:
                return (0 if gain >= WORTHWHILE_GAIN else 2), -gain
            # Most is gained where no loader runs, and settings add up. Compiling takes long.
            kinds = [BY_SETTING[key] for key in self._changes[case.id] if key in AXES]
            setup = sum(kind.first_trial_seconds for kind in kinds)
            own = case.settings
            return 1, setup, own.data_on != "device", -len(self._changes[case.id]), -own.num_workers

        def lead(case: Case) -> tuple[float, ...]:
            gain = gains[case.id] or 0
            return not (gain > 1 and self._is_safe(case)), -gain, not self._is_safe(case)

        first: list[Case] = []
        for group in self._groups(cases):
            first += [case for case in group if not self._changes[case.id]]
            others = sorted((case for case in group if self._changes[case.id]), key=promise)
            first += sorted(others, key=lead)[:1]
        return list({case.id: case for case in (*first, *sorted(cases, key=promise))}.values())

    def _groups(self, cases: Sequence[Case]) -> list[list[Case]]:
        """The cases that share a baseline."""
        groups: dict[object, list[Case]] = {}
        for case in cases:
            baseline = self._baseline[case.id]
            groups.setdefault(baseline.id if baseline else case.workload, []).append(case)
        return list(groups.values())

    def _is_safe(self, case: Case) -> bool:
        """Whether it changes speed only, so that it can be advised."""
        axes = (AXES.get(key) for key in self._changes[case.id])
        differs = any(trial.readings.get("checked") is False for trial in self._trials[case.id])
        return not differs and all(axis and axis.changes is Change.SPEED for axis in axes)

    def _costs(self, cases: Sequence[Case]) -> dict[str, float]:
        """The seconds to allow for each case's next trial. An untried one is like the others."""
        known = {c.id: expected_seconds(own) for c in cases if (own := self._trials[c.id])}
        usual = median(known.values()) if known else _BESIDE_TRAINING_SECONDS
        return {case.id: _MARGIN * known.get(case.id, usual) for case in cases}

    def _gain(self, case: Case) -> float | None:
        """Its speed-up so far: 1 without a baseline, and None before its first trial."""
        own, baseline = self._times(case), self._baseline[case.id]
        return median((baseline and self._times(baseline)) or own) / median(own) if own else None

    def _rough_figure(self, case: Case) -> str:
        count, baseline = len(self._times(case)), self._baseline[case.id]
        if not (gain := self._gain(case)) or not baseline or not self._times(baseline):
            return ""
        trials = "One trial" if count == 1 else f"{count} trials"
        return f" {trials} gave about {times(gain)}, too few to rank it."

    def _times(self, case: Case) -> list[float]:
        return [t.seconds_per_sample for t in self._trials[case.id] if t.seconds_per_sample]
