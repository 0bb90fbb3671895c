"""The tuner's trials: each set of changes measured at most once, within a budget."""

import math
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from trainsweep.analysis.diagnosis import diagnose
from trainsweep.analysis.ranking import changed, differences
from trainsweep.errors import InputError
from trainsweep.optimizations import BY_SETTING, OPTIMIZATIONS
from trainsweep.optimizations.records import Changes
from trainsweep.optimizations.reuse_batch import CEILING
from trainsweep.plan.axes import Change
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

CONFIRMATIONS = 3
FLAGS = {kind.setting for kind in OPTIMIZATIONS if kind.is_flag}
_MEMORY_READINGS = ("peak_reserved_bytes", "peak_tree_memory_bytes", "peak_host_memory_bytes")
_CLOSING_SECONDS = 6.0  # for the result and its report


@dataclass(frozen=True, kw_only=True)
class ResourceLimits:
    memory_bytes: float = math.inf
    cores: float = math.inf


@dataclass(frozen=True)
class Probe:
    """One trial of the baseline with some changes."""

    changes: Changes
    case: Case
    trial: Trial
    duration: float
    """The wall-clock seconds that another trial of it would take."""
    epochs: float = 1.0
    """The epochs that it needs to reach the baseline's score."""

    @property
    def cost(self) -> float:
        """The value that the search minimises: seconds per sample, times the epochs needed."""
        return (self.trial.seconds_per_sample or math.inf) * self.epochs

    @property
    def settings(self) -> dict[str, Any]:
        return to_flat(self.case.settings)

    @property
    def cores(self) -> float:
        return float(self.trial.readings.get("cpu_cores") or 0)

    @property
    def setup_seconds(self) -> float:
        readings = self.trial.readings
        return sum(readings.get(key) or 0 for key in ("setup_seconds", "compile_seconds"))

    @property
    def checked(self) -> bool | None:
        return self.trial.readings.get("checked")

    @property
    def is_ceiling(self) -> bool:
        return CEILING.items() <= self.settings.items()

    @property
    def learns_otherwise(self) -> bool:
        """Whether it must be compared by its time to a score."""
        return any(AXES[key].changes is Change.LEARNING for key in self.changes if key in AXES)

    def excess(self, limits: ResourceLimits) -> float:
        """How many times over the limits it is. 1 if it is within them."""
        readings = self.trial.readings
        memory = next(filter(None, map(readings.get, _MEMORY_READINGS)), 0)
        return float(max(self.cores / limits.cores, memory / limits.memory_bytes, 1))


class TrialBudget:
    """Runs the search's trials, each only if there is then still time to confirm the winner."""

    def __init__(self, runner: Runner, journal: Journal, deadline: float) -> None:
        self._runner, self._journal, self.plan = runner, journal, runner.plan
        self.deadline = self._job_deadline = deadline
        self.workload = self.plan.scenario.workloads[0]
        self.facts, self.target = self.plan.facts(self.workload), self.plan.targets[self.workload]
        self.probes: dict[str, Probe] = {}
        self.dropped: dict[str, str] = {}
        """The candidates that the budget had no room for, and what each would have changed."""
        self._checks: dict[str, Readings] = {}
        self.lacking_seconds = 0.0
        """The largest amount of time by which one of those did not fit."""

    def case(self, changes: Mapping[str, Any]) -> Case:
        return make_case(self.workload, self.facts, self.plan.scenario.baseline, changes)

    def is_new(self, changes: Changes) -> bool:
        case = self.case(changes)
        fresh = case.id not in self.probes and case.id not in self.dropped
        return fresh and not self.plan.skip_reason(case)

    def start(self) -> Probe:
        self._job_deadline = self.deadline - _CLOSING_SECONDS
        return self._measure({})

    def probe(self, changes: Changes, best: Probe) -> Probe | None:
        """Measure these changes. None if that and confirming them would not fit in the budget."""
        if known := self.probes.get(self.case(changes).id):
            return replace(known, changes=changes)
        extra = self._repeated_setup(changes, best)
        new = changed(to_flat(self.case(changes).settings), best.settings)
        once = sum(BY_SETTING[key].first_trial_seconds for key in new if key in AXES and new[key])
        latest = self.deadline - self.reserve(best) - (CONFIRMATIONS + 1) * extra
        if (lacking := time.monotonic() + best.duration + extra + once - latest) > 0:
            case = self.case(changes)
            self.dropped[case.id] = differences(to_flat(case.settings), best.settings)
            self.lacking_seconds = max(self.lacking_seconds, lacking)
            return None
        self._job_deadline = latest
        return self._measure(changes)

    def again(self, probes: Sequence[Probe]) -> list[float] | None:
        """Each one's seconds for a sample in one more trial, if confirming leaves time for them."""
        latest = self.deadline - self.reserve(probes[0])
        if time.monotonic() + sum(probe.duration for probe in probes) > latest:
            return None
        self._job_deadline, seconds = latest, []
        for probe in probes:
            trial = self._runner.trial(probe.case, 0, deadline=latest)
            print(trial_line("again", trial), file=sys.stderr)
            seconds.append(trial.seconds_per_sample or math.inf)
        return seconds if all(map(math.isfinite, seconds)) else None

    def check(self, probe: Probe) -> Readings:
        """Check the case against the baseline, once. Returns the readings `checked` and `check`."""
        case = probe.case
        if case.id not in self._checks:
            seconds = probe.trial.seconds_per_sample or 1
            found = self._runner.check(case, seconds, self._limits())
            cut_short = self._job_deadline < min(time.monotonic(), self.deadline)
            if cut_short and found.get("checked") is None:
                return {}  # the search's time ran out, and the answer's check gets another try
            self._checks[case.id] = found
            if (known := self.probes.get(case.id)) and known.trial.status == "ok":
                known.trial.readings.update(self._checks[case.id])
                self.record(case, known.trial)
        return self._checks[case.id]

    def checks(self) -> Mapping[str, Readings]:
        return self._checks

    def can_confirm(self, *probes: Probe, rounds: float = CONFIRMATIONS) -> bool:
        return rounds * sum(probe.duration for probe in probes) <= self.seconds_left()

    def reserve(self, best: Probe) -> float:
        """The time to keep for confirming the baseline, the best and the flags, with checks."""
        baseline = self.probes[self.case({}).id]
        flags = 0 if set(best.changes) <= FLAGS else best.duration
        one_round = baseline.duration + best.duration + flags
        return (CONFIRMATIONS + 1) * one_round + _CLOSING_SECONDS

    def seconds_left(self) -> float:
        return self.deadline - _CLOSING_SECONDS - time.monotonic()

    def confirm(self, probe: Probe, number: int) -> Trial | None:
        """A fresh trial, if there is time for it."""
        self._job_deadline = self.deadline - _CLOSING_SECONDS / 2
        if time.monotonic() + probe.duration > self._job_deadline:
            return None
        trial = self._runner.trial(probe.case, number, deadline=self._job_deadline)
        print(trial_line("confirm", trial), file=sys.stderr)
        return trial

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
        case, began = self.case(changes), time.monotonic()
        trial = self._runner.trial(case, 0, deadline=self._job_deadline)
        if trial.status == "invalid" and not changes:
            raise InputError(f"{self.workload.name}: {trial.reason}")
        self.record(case, trial)
        compiling = trial.readings.get("compile_seconds") or 0  # a warm cache saves most of it
        tries = 1 + (trial.readings.get("retries") or 0)
        kept = trial.readings.get("kept_setup_seconds") or 0
        duration = (time.monotonic() - began - 0.8 * compiling - kept) / tries
        self.probes[case.id] = Probe(changes, case, trial, duration)
        print(trial_line("search", trial), file=sys.stderr)
        return self.probes[case.id]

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
