"""Runs a plan's trials: the jobs that each one takes, and the sensors around them."""

import contextlib
import itertools
import math
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self, cast

from trainsweep.errors import Edited, InputError
from trainsweep.hook.redirect import RepoCopy
from trainsweep.plan.cases import Case
from trainsweep.plan.scratch import cache_variables
from trainsweep.plan.settings import to_flat
from trainsweep.plan.sources import edited_files
from trainsweep.plan.support import replica_count
from trainsweep.plan.workloads import WorkloadRef
from trainsweep.process.jobs import Failure, Ranks
from trainsweep.process.launcher import Launcher, TimeLimits
from trainsweep.process.tasks import Answer, Learn, Task, Timed, TimeTrial, TryFit
from trainsweep.result.files import require_writable
from trainsweep.result.journal import Trial
from trainsweep.result.privacy import scrub
from trainsweep.result.readings import Readings, require_listed
from trainsweep.result.saving import lock
from trainsweep.run import checking
from trainsweep.run.fitting import accumulation_advice, largest_batch
from trainsweep.run.forker import Forker
from trainsweep.run.plan import make_plan
from trainsweep.run.request import Request
from trainsweep.sensors.recorder import Recorder

_GOLDEN_RATIO = 0.6180339887  # its multiples spread evenly over 0 to 1, however many there are
_LARGEST_STREAM_BATCH = 2**20
_RETREATS = 3
_MOST_RETRIES = 2  # of one trial
# Each undisturbed trial earns half a retry, so a disturbance that lasts costs only those saved up.
_MOST_SAVED_RETRIES, _RETRY_EARNED = 4, 0.5
_JOB_PORTS = 3  # after the one where the launchers meet


class Runner:
    """Plans a request on this machine, then runs trials of its cases.

    With `exploring`, cases share one compile cache, and one that runs out of memory gets no advice.
    With `forks`, a script is started once, and its later runs are forked where they can be.
    """

    def __init__(
        self,
        request: Request,
        *,
        launcher: Launcher | None = None,
        repo_copy: RepoCopy | None = None,
        exploring: bool = False,
        forks: bool = False,
    ) -> None:
        if sys.platform != "linux":
            raise InputError("Measuring needs Linux or WSL2. Reading results works everywhere.")
        if request.out:
            require_writable(request.out)
        self.began = time.monotonic()
        with contextlib.ExitStack() as stack:
            folder = tempfile.TemporaryDirectory(prefix="trainsweep-", ignore_cleanup_errors=True)
            self.scratch = Path(stack.enter_context(folder))
            self.launcher = stack.enter_context(contextlib.closing(launcher or Launcher()))
            self.forker = stack.enter_context(contextlib.closing(Forker(self.launcher, forks)))
            self.plan = make_plan(request, self.forker, self.scratch, repo_copy)
            self._held = stack.pop_all()
        self._exploring, self._launches = exploring, 0
        self._retries_left: float = _MOST_SAVED_RETRIES
        self._baseline_seconds: dict[WorkloadRef, float] = {}
        self._places = {case.id: place for place, case in enumerate(self.plan.cases)}
        self._largest: dict[str, int | Failure] = {}
        self._limits = TimeLimits(self.plan.scenario.timeout, self.plan.scenario.setup_timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._held.close()

    def claim_device(self) -> list[str]:
        """Lock the device, and return the plan's warnings with one more if another run has it."""
        name, device = (self.plan.uuids[0], "GPU") if self.plan.uuids else ("cpu", "CPU")
        file = Path(tempfile.gettempdir(), f"trainsweep-{os.getuid()}-{name}.lock")
        try:
            with contextlib.suppress(OSError):
                busy = f"Another trainsweep run is using this {device}, which skews both."
                self._held.enter_context(lock(file, busy))
        except InputError as error:
            return [*self.plan.warnings, str(error)]
        return [*self.plan.warnings]

    def trial(
        self,
        case: Case,
        number: int,
        *,
        deadline: float = math.inf,
        far_slower: float = math.inf,
        min_time: float = 0.0,
        on_tick: Callable[[], None] | None = None,
        check: bool = False,
    ) -> Trial:
        """Measure the case once. Status "invalid" means that the workload itself is wrong.

        With `check`, a case that is not `far_slower` is also checked against its baseline.
        """
        began, facts = time.monotonic(), self.plan.facts(case.workload)
        limits = replace(self._limits, deadline=deadline, on_tick=on_tick)
        # No two trials start at the same sample, or the page cache would serve the second.
        turn = self._place(case)
        if not facts.shuffled:  # then every epoch has one order
            turn = turn * self.plan.scenario.repeats + number
        scenario, start = self.plan.scenario, turn * _GOLDEN_RATIO % 1
        counts = not number or scenario.budget is None  # a gate reads whether they vary
        min_time = max(min_time, scenario.min_time)
        task = TimeTrial(
            number,
            start,
            min_time,
            far_slower,
            scenario.whole_epochs,
            counts,
            self._exploring,
        )
        reason = self.plan.skip_reason(case)
        found = Failure("skipped", reason) if reason else self._measure(case, task, limits)
        if edited := edited_files(facts.files):
            raise Edited(f"{', '.join(edited)} changed while {case.workload.name} was measured.")
        if isinstance(found, Timed):
            found.readings["unfit_settings"] = [k for k, v in facts.evidence.items() if v is False]
        require_listed(found.readings)
        trial = partial(Trial, case=case.id, number=number, readings=found.readings)
        if isinstance(found, Failure):
            return trial(status=found.status, reason=scrub(found.reason))
        if not case.cell:
            self._baseline_seconds[case.workload] = found.seconds_per_sample
        if check and found.seconds_per_sample < far_slower:
            found.readings.update(self.check(case, found.seconds_per_sample, limits))
        return trial(
            status="ok",
            seconds_per_sample=found.seconds_per_sample,
            notes=found.notes,
            wall_seconds=time.monotonic() - began,
        )

    def check(self, case: Case, seconds_per_sample: float, limits: TimeLimits) -> Readings:
        """Compare the case's batches and first updates with its baseline's."""
        size, baseline = self.batch_size(case, limits), self.plan.baseline(case.workload, case)
        slowest = max(seconds_per_sample, self._baseline_seconds.get(case.workload, 0))
        task = isinstance(size, int) and checking.check_for(case, baseline, size, slowest)
        return checking.readings_of(self.ask(case, task, limits)) if task else {}

    def follow(self, trials: Sequence[Trial]) -> None:
        """Time as much of a command as these trials from elsewhere did."""
        for trial, target in itertools.product(trials, self.plan.targets.values()):
            target.follow(trial.readings)

    def remember(self, trial: Trial) -> None:
        """`follow` a trial from elsewhere, and keep what its "max" came to, or its failure."""
        self.follow([trial])
        if "batch_size=max" in trial.case:
            size = trial.readings.get("batch_size_used")
            self._largest[trial.case] = size or Failure(trial.status, str(trial.reason))

    def batch_size(self, case: Case, limits: TimeLimits | None = None) -> int | Failure:
        """The number that the case's batch size stands for, or why there is none."""
        if case.settings.batch_size != "max":
            return case.settings.batch_size
        if case.id not in self._largest:
            steps = case.settings.accumulation_steps
            samples = self.plan.facts(case.workload).data["size"]
            most = max(samples // steps, 1) if samples else _LARGEST_STREAM_BATCH
            attempt = partial(self._try_fit, case, limits, steps=steps)
            self._largest[case.id] = largest_batch(attempt, most)
        return self._largest[case.id]

    def ask(
        self,
        case: Case,
        task: Task[Answer],
        limits: TimeLimits | None = None,
        *,
        seed_offset: int = 0,
        recorder: Recorder | None = None,
        **batch: int,
    ) -> Answer | Failure:
        """Do the task for the case in a child process. `batch` replaces some of its settings."""
        size = self._largest.get(case.id)
        found = {"batch_size": size} if isinstance(size, int) else {}
        job = self.plan.targets[case.workload].job(to_flat(case.settings) | found | batch, task)
        caches = cache_variables(self.scratch, 0 if self._exploring else self._place(case))
        job = replace(
            job,
            seed=job.seed + seed_offset,
            environment={**job.environment, **caches},
            limit_memory=case.settings.batch_size == "max" or bool(batch),
            ranks=self._ranks(case) if case.settings.parallel == "ddp" and not job.launch else None,
        )
        return cast(Answer | Failure, self.forker.run(job, limits or self._limits, recorder))

    def _ranks(self, case: Case) -> Ranks:
        nodes = self.plan.request.nodes
        # A node that is ahead must not join the last job's rendezvous, so the port changes.
        self._launches += 1
        port = nodes.port + 1 + self._launches % _JOB_PORTS
        return replace(nodes, each_node=self._devices_here(case), port=port)

    def _devices_here(self, case: Case) -> int:
        count = replica_count(case.settings, self.plan.hardware)
        return count // self.plan.hardware.nodes if case.settings.parallel == "ddp" else count

    def _measure(self, case: Case, task: TimeTrial, limits: TimeLimits) -> Timed | Failure:
        searches = case.settings.batch_size == "max" and case.id not in self._largest
        if isinstance(size := self.batch_size(case, limits), Failure):
            return size
        found = self._time(case, task, limits)
        # At the very edge, a few updates can survive where a longer run fragments memory.
        for _ in range(_RETREATS if searches else 0):
            if isinstance(found, Failure) and found.status == "out_of_memory" and size > 1:
                self._largest[case.id] = size = size * 49 // 50
                found = self._time(case, task, limits)
        if not isinstance(found, Failure):
            return self._with_time_to_target(case, task.number, found, limits)
        advises = size == case.settings.batch_size and size > 1 and not self._exploring
        advises = advises and not self.plan.targets[case.workload].is_script
        if found.status == "out_of_memory" and advises and self.plan.hardware.nodes == 1:
            attempt = partial(self._try_fit, case, limits)
            advice = accumulation_advice(attempt, size, case.settings.accumulation_steps)
            return replace(found, reason=f"{found.reason} {advice}")
        return found

    def _time(self, case: Case, task: TimeTrial, limits: TimeLimits) -> Timed | Failure:
        """Time the case, and again if that was disturbed and the run has retries left."""
        found = self._time_once(case, task, limits)
        for retries in range(_MOST_RETRIES + 1):
            if isinstance(found, Failure):
                break
            found.readings["retries"] = retries
            if not found.readings["disturbed"]:
                self._retries_left = min(self._retries_left + _RETRY_EARNED, _MOST_SAVED_RETRIES)
                break
            # Nodes must all run the same jobs.
            if retries == _MOST_RETRIES or self._retries_left < 1 or self.plan.hardware.nodes > 1:
                break
            self._retries_left -= 1
            if isinstance(again := self._time_once(case, task, limits), Failure):
                break
            # Only the first try found the compile cache cold.
            again.readings["compile_seconds"] = found.readings["compile_seconds"]
            found = again
        return found

    def _time_once(self, case: Case, task: TimeTrial, limits: TimeLimits) -> Timed | Failure:
        with contextlib.closing(Recorder(self.plan.uuids[: self._devices_here(case)])) as recorder:
            timed = self.ask(case, task, limits, recorder=recorder)
        if isinstance(timed, Failure):
            return timed
        sensed, notes = recorder.readings(timed.weights, timed.samples), [*timed.notes]
        if case.settings.parallel == "ddp" and (nodes := self.plan.hardware.nodes) > 1:
            sensed |= {"energy_joules_per_sample": None, "gpu_power_watts": None}
            notes.append(f"It ran on {nodes} nodes. GPU sensors cover the first alone.")
        if sensed["throttling"]:
            notes.append(f"The GPU was throttled: {', '.join(sensed['throttling'])}.")
        return replace(timed, readings=timed.readings | sensed, notes=notes)

    def _with_time_to_target(
        self, case: Case, number: int, timed: Timed, limits: TimeLimits
    ) -> Timed | Failure:
        scenario = self.plan.scenario
        if scenario.target is None or case.settings.reuse_batch:
            return timed
        task = Learn(scenario.target, scenario.max_epochs)
        if isinstance(learned := self.ask(case, task, limits, seed_offset=number), Failure):
            return learned
        readings = {
            "scores": learned.scores,
            "epochs_to_target": learned.epochs,
            "wall_seconds_to_target": learned.wall_seconds,
            # At the warm rate: in a first epoch of 0.3 s, starting CUDA would be all that showed.
            "seconds_to_target": learned.epochs and learned.samples * timed.seconds_per_sample,
        }
        return replace(timed, readings=timed.readings | readings)

    def _try_fit(
        self, case: Case, limits: TimeLimits | None, size: int, steps: int
    ) -> Failure | None:
        found = self.ask(case, TryFit(), limits, batch_size=size, accumulation_steps=steps)
        return found if isinstance(found, Failure) else None

    def _place(self, case: Case) -> int:
        return self._places.setdefault(case.id, len(self._places))
