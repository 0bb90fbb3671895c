"""The tuner's trials: each set of changes measured at most once, within a budget."""

import itertools
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from trainsweep.analysis.diagnosis import diagnose
from trainsweep.analysis.ranking import changed, differences
from trainsweep.errors import OUT_OF_BUDGET, InputError
from trainsweep.optimizations import BY_SETTING, OPTIMIZATIONS
from trainsweep.optimizations.records import Changes
from trainsweep.plan.cases import Case, make_case
from trainsweep.plan.next_steps import KnownTraining
from trainsweep.plan.settings import AXES, to_flat
from trainsweep.process.jobs import Failure
from trainsweep.process.launcher import TimeLimits
from trainsweep.process.tasks import Answer, Profiled, TakeProfile, Task
from trainsweep.result.header import PlannedCase
from trainsweep.result.journal import Journal, Trial
from trainsweep.result.readings import Readings
from trainsweep.run.profile import profile_case
from trainsweep.run.progress import trial_line
from trainsweep.run.runner import Runner
from trainsweep.tuning.probe import Probe
from trainsweep.tuning.progress import Progress, key_for

CONFIRMATIONS, MOST_ROUNDS_OF_A_SCRIPT = 3, 8
_LARGE_LEAD = 2.0  # which the fewest rounds can prove
_LONGEST_TIMING_SECONDS = 5.0
FLAGS = {kind.setting for kind in OPTIMIZATIONS if kind.is_flag}
_WARM_SHARE = 0.2  # of a compilation, once its cache is warm
CLOSING_SECONDS = 6.0  # for the result and its report


class TrialBudget:
    """Runs the search's trials, each only if there is then still time to confirm the winner."""

    def __init__(
        self, runner: Runner, journal: Journal, progress: Progress, deadline: float
    ) -> None:
        self._progress, self._round_seconds = progress, 0.0
        self.keeps_reserve = True
        """False where the budget is too small for that, and all of it goes to the search."""
        self._runner, self._journal, self.plan = runner, journal, runner.plan
        self.deadline = self._job_deadline = deadline
        self.workload = self.plan.scenario.workloads[0]
        self.facts, self.target = self.plan.facts(self.workload), self.plan.targets[self.workload]
        self.probes: dict[str, Probe] = {}
        self.dropped: dict[str, str] = {}
        """The candidates that the budget had no room for, and what each would have changed."""
        self._checks: dict[str, Readings] = {}

    def case(self, changes: Mapping[str, Any]) -> Case:
        return make_case(self.workload, self.facts, self.plan.scenario.baseline, changes)

    def is_new(self, changes: Changes) -> bool:
        case = self.case(changes)
        fresh = case.id not in self.probes and case.id not in self.dropped
        return fresh and not self.plan.skip_reason(case)

    def start(self) -> Probe:
        self._job_deadline = self.deadline - CLOSING_SECONDS
        return self._measure({})

    def probe(self, changes: Changes, best: Probe, *, may_gain: bool = True) -> Probe | None:
        """Measure these changes. None if that and confirming them would not fit in the budget.

        Only one that `may_gain` is then named as dropped.
        """
        if known := self.probes.get(self.case(changes).id):
            return replace(known, changes=changes)
        if key_for("search", self.case(changes).id) in self._progress:
            return self._measure(changes)
        extra = self._repeated_setup(changes, best)
        new = changed(to_flat(self.case(changes).settings), best.settings)
        once = sum(BY_SETTING[key].first_trial_seconds for key in new if key in AXES and new[key])
        extra += _WARM_SHARE * once
        latest = self.deadline - self.reserve(best) - (CONFIRMATIONS + 1) * extra
        if self.target.is_script and len(self.probes) == 1 and not once:  # the likeliest gains
            latest = self.deadline - self._kept_from_checks(best)
        if time.monotonic() + best.duration + extra + once > latest:
            if may_gain:
                case = self.case(changes)
                self.dropped[case.id] = differences(to_flat(case.settings), best.settings)
            return None
        # What is slow to start is also slow to check and to confirm, by an amount yet unknown.
        now = time.monotonic()
        is_open_ended = once and self.target.is_script
        self._job_deadline = max((now + latest) / 2, now + once) if is_open_ended else latest
        probe = self._measure(changes)
        if _ran_out(probe.trial) and may_gain:
            self.dropped[probe.case.id] = differences(probe.settings, best.settings)
        return probe

    def again(self, probes: Sequence[Probe]) -> list[float] | None:
        """Each one's seconds for a sample in one more trial, if confirming leaves time for them."""
        latest = self.deadline - self.reserve(probes[0])
        fits = time.monotonic() + sum(probe.duration for probe in probes) <= latest
        trials = (
            self._round("again", probes, 0, latest) if fits or self._has("again", probes) else []
        )
        seconds = [trial.seconds_per_sample for trial in trials if trial.seconds_per_sample]
        return seconds if len(seconds) == len(probes) else None

    def check(self, probe: Probe) -> Readings:
        """Check the case against the baseline, once. Returns the readings `checked` and `check`."""
        case = probe.case
        if case.id not in self._checks:
            if (key := key_for("check", case.id)) not in self._progress:
                self._job_deadline = max(
                    self._job_deadline, self.deadline - self._kept_from_checks(probe)
                )
                found = self._runner.check(
                    case, probe.trial.seconds_per_sample or 1, self._limits()
                )
                if found.get("check") == OUT_OF_BUDGET:
                    return {}  # the answer's check gets another try
                self._progress.keep(key, [Trial(case=case.id, number=0, status="", readings=found)])
            found = self._progress[key][0][0].readings
            self._checks[case.id] = found
            if (known := self.probes.get(case.id)) and known.trial.status == "ok":
                known.trial.readings.update(self._checks[case.id])
                self.record(case, known.trial)
        return self._checks[case.id]

    def checks(self) -> Mapping[str, Readings]:
        return self._checks

    def rounds(self, probes: Sequence[Probe]) -> float:
        """How many rounds of fresh trials these can have, with those of an earlier tuning."""
        done = next(n for n in itertools.count() if not self._has(f"confirm {n + 1}", probes))
        return done + max(self.seconds_left(), 0) / sum(probe.fresh_duration for probe in probes)

    def reserve(self, best: Probe) -> float:
        """The time to keep for confirming the baseline, the best and the flags, with checks."""
        checks = sum(probe.duration for probe in self._finalists(best))
        return self._kept_from_checks(best) + checks + self._for_a_small_lead(best)

    def _kept_from_checks(self, best: Probe) -> float:
        one_round = sum(probe.fresh_duration for probe in self._finalists(best))
        return CONFIRMATIONS * one_round * self.keeps_reserve + CLOSING_SECONDS

    def _for_a_small_lead(self, best: Probe) -> float:
        """The time for the further rounds that it needs, which comes before more searching."""
        more = MOST_ROUNDS_OF_A_SCRIPT - CONFIRMATIONS
        one_round = sum(probe.fresh_duration for probe in self._finalists(best))
        return more * one_round * (self.keeps_reserve and self._has_small_lead(best))

    def _has_small_lead(self, best: Probe) -> bool:
        is_small = self.probes[self.case({}).id].cost < _LARGE_LEAD * best.cost
        return self.target.is_script and bool(best.changes) and is_small

    def _finalists(self, best: Probe) -> list[Probe]:
        has_flags_alone = not (self.target.is_script or set(best.changes) <= FLAGS)
        return [self.probes[self.case({}).id], best, *[best] * has_flags_alone]

    def seconds_left(self) -> float:
        return self.deadline - CLOSING_SECONDS - time.monotonic()

    def confirm(self, probes: Sequence[Probe], number: int) -> list[Trial]:
        """A fresh trial of each, or none at all if time runs out."""
        work, latest = f"confirm {number}", self.deadline - CLOSING_SECONDS / 2
        began, estimate = time.monotonic(), sum(probe.fresh_duration for probe in probes)
        if self._has(work, probes):
            return self._round(work, probes, number, latest)
        estimate = self._round_seconds if number > 1 and self._round_seconds else estimate
        if began + estimate > latest:
            return []
        with self._runner.forker.afresh():
            trials = self._round(work, probes, number, latest)
        self._round_seconds = time.monotonic() - began
        return trials

    def _has(self, work: str, probes: Sequence[Probe]) -> bool:
        return key_for(work, *(probe.case.id for probe in probes)) in self._progress

    def _round(self, work: str, probes: Sequence[Probe], number: int, latest: float) -> list[Trial]:
        key, trials, self._job_deadline = key_for(work, *(p.case.id for p in probes)), [], latest
        longer: dict[str, Any] = {}
        if number and self._has_small_lead(probes[-1]):  # beside a start, more timing costs little
            start = probes[-1].fresh_duration - probes[-1].duration
            longer["min_time"] = min(start / 1.5, _LONGEST_TIMING_SECONDS)
        if key not in self._progress:
            for probe in probes:
                trials.append(self._runner.trial(probe.case, number, deadline=latest, **longer))
                print(trial_line(work.split()[0], trials[-1]), file=sys.stderr)
                if _ran_out(trials[-1]):
                    return []
            self._progress.keep(key, trials)
        return self._progress[key][0]

    def ask(self, case: Case, task: Task[Answer], seed: int = 0) -> Answer | Failure:
        """Run a task other than a trial, under the same deadline as the last trial."""
        return self._runner.ask(case, task, self._limits(), seed_offset=seed)

    def profile(self, case: Case, deadline: float) -> Profiled | Failure:
        task = TakeProfile(seconds=2.0)
        return profile_case(self._runner, case, task, replace(self._limits(), deadline=deadline))

    def end_search(self) -> None:
        """Let later tasks use the time that was kept from the search."""
        self._job_deadline = self.deadline

    def record(self, case: Case, trial: Trial) -> None:
        """Put a trial on disk. A case's first fresh trial replaces its one from the search."""
        if trial.number <= 1:
            self._journal.plan(PlannedCase.of(case))
        self._journal.append(
            replace(trial, readings=trial.readings | self._checks.get(case.id, {}))
        )

    def _limits(self) -> TimeLimits:
        scenario = self.plan.scenario
        return TimeLimits(scenario.timeout, scenario.setup_timeout, self._job_deadline)

    def _measure(self, changes: Changes) -> Probe:
        case = self.case(changes)
        is_known = (key := key_for("search", case.id)) in self._progress
        (trial,), duration = self._progress[key] if is_known else self._search_trial(case)
        if trial.status == "invalid" and not changes:
            raise InputError(f"{self.workload.name}: {trial.reason}")
        if not _ran_out(trial) and (changes or trial.status == "ok"):
            self._progress.keep(key, [trial], duration)
        self.record(case, trial)
        self.probes[case.id] = Probe(changes, case, trial, duration)
        print(trial_line("earlier" if is_known else "search", trial), file=sys.stderr)
        return self.probes[case.id]

    def _search_trial(self, case: Case) -> tuple[list[Trial], float]:
        began = time.monotonic()
        trial = self._runner.trial(case, 0, deadline=self._job_deadline)
        compiling = trial.readings.get("compile_seconds") or 0
        tries = 1 + (trial.readings.get("retries") or 0)
        kept = trial.readings.get("kept_setup_seconds") or 0
        seconds = time.monotonic() - began - (1 - _WARM_SHARE) * compiling - kept
        return [trial], max(seconds, 0.1) / tries

    def _repeated_setup(self, changes: Changes, best: Probe) -> float:
        """The seconds that each trial's set-up takes beyond the best case's."""
        if self.target.is_script:  # its trials share what the first of them has read
            return 0.0
        baseline = self.training(self.probes[self.case({}).id]).situation()
        new, old = (
            sum(kind.setup_seconds(settings, baseline) for kind in OPTIMIZATIONS)
            for settings in (to_flat(self.case(changes).settings), best.settings)
        )
        return max(new - old, 0.0)

    def training(self, probe: Probe) -> KnownTraining:
        readings = {**probe.trial.readings, "seconds_per_sample": probe.cost}
        found = diagnose(
            on_gpu=bool(self.plan.hardware.gpus),
            utilization=readings.get("gpu_utilization"),
            wait_share=readings.get("data_wait_share") or 0,
        )
        return KnownTraining(
            settings=probe.settings,
            machine=self.plan.machine,
            bottleneck=found.bottleneck,
            readings=readings,
            evidence=self.facts.evidence,
            is_script=self.target.is_script,
        )


def _ran_out(trial: Trial) -> bool:
    return str(trial.reason).endswith(OUT_OF_BUDGET)
