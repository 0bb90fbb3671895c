"""A trial as the run sees it: the jobs that it takes, and the sensors around them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from trainsweep.plan.cases import Case
from trainsweep.plan.scratch import cache_variables
from trainsweep.plan.settings import to_flat
from trainsweep.plan.support import obstacle, replica_count
from trainsweep.process.jobs import Job, Outcome, Ranks
from trainsweep.result.journal import Trial
from trainsweep.result.privacy import scrub
from trainsweep.run.fitting import accumulation_advice, largest_batch
from trainsweep.run.plan import Bench
from trainsweep.sensors.gpu import Gpu
from trainsweep.sensors.recorder import Recorder

_GOLDEN_RATIO = 0.6180339887  # its multiples spread evenly over 0 to 1, however many there are
_LARGEST_STREAM_BATCH = 2**20
_RETREATS = 3
_JOB_PORTS = 3  # after the one where the launchers meet


class Runner:
    def __init__(
        self, bench: Bench, *, cases: Sequence[Case] = (), exploring: bool = False
    ) -> None:
        """One that `exploring` shares a compile cache, and seeks no batch that would fit."""
        self.bench, self._exploring = bench, exploring
        self._places = {case.id: place for place, case in enumerate(cases)}
        self._launches = 0
        self.far_slower = math.inf
        """Seconds for a sample, from which on a trial does not look for leaks."""
        self._largest: dict[str, int | Outcome] = {}

    def obstacle(self, case: Case) -> str | None:
        return obstacle(case.settings, self.bench.hardware)

    def trial(self, case: Case, number: int) -> Trial:
        """Status "invalid" means that the workload itself is wrong, whatever the settings."""
        if reason := self.obstacle(case):
            outcome = Outcome(status="skipped", reason=reason)
        elif isinstance(size := self.batch_size(case), Outcome):
            outcome = size
        else:
            outcome = self._measure(case, number, size)
            self.bench.require_unedited(case.workload)
        if outcome.status == "ok":
            return Trial(case=case.id, number=number, status="ok", **outcome.value)
        reason = scrub(str(outcome.reason))
        return Trial(
            case=case.id,
            number=number,
            status=outcome.status,
            reason=reason,
            readings=outcome.value,
        )

    def remember(self, trial: Trial) -> None:
        """A resumed run must keep the batch that "max" came to."""
        if "batch_size=max" in trial.case and trial.status == "ok":
            self._largest[trial.case] = trial.readings["batch_size_used"]

    def batch_size(self, case: Case) -> int | Outcome:
        """The number that the case's batch size stands for, or why there is none."""
        if case.settings.batch_size != "max":
            return case.settings.batch_size
        if case.id not in self._largest:
            steps = case.settings.accumulation_steps
            samples = self.bench.facts[case.workload.name].data["size"]
            limit = max(samples // steps, 1) if samples else _LARGEST_STREAM_BATCH
            self._largest[case.id] = largest_batch(lambda n: self._try_fit(case, n, steps), limit)
        return self._largest[case.id]

    def trial_job(self, case: Case, number: int) -> Job:
        # No two trials start at the same sample, or the page cache would serve the second.
        scenario, turn = self.bench.scenario, self._place(case)
        if not self.bench.facts[case.workload.name].shuffled:  # then every epoch has one order
            turn = turn * scenario.repeats + number
        start = turn * _GOLDEN_RATIO % 1
        limits = {"min_time": scenario.min_time, "far_slower": self.far_slower}
        return self.job(case, "trial", number=number, start=start, **limits)

    def job(self, case: Case, kind: str, **options: Any) -> Job:
        size = self._largest.get(case.id)
        return self.bench.job(
            kind,
            case.workload,
            settings=to_flat(case.settings)
            | ({"batch_size": size} if isinstance(size, int) else {}),
            environment=cache_variables(
                self.bench.scratch, 0 if self._exploring else self._place(case)
            ),
            limit_memory=case.settings.batch_size == "max",
            ranks=self._ranks(case) if case.settings.parallel == "ddp" else None,
            options=options,
        )

    def _ranks(self, case: Case) -> Ranks:
        nodes = self.bench.request.nodes
        # A node that is ahead must not join the last job's rendezvous, so the port changes.
        self._launches += 1
        each_node = replica_count(case.settings, self.bench.hardware) // nodes.nodes
        return replace(
            nodes, each_node=each_node, port=nodes.port + 1 + self._launches % _JOB_PORTS
        )

    def _measure(self, case: Case, number: int, size: int) -> Outcome:
        outcome = self._time(case, number)
        if case.settings.batch_size != "max":
            if (
                outcome.status == "out_of_memory"
                and size > 1
                and not self._exploring
                and self.bench.hardware.nodes == 1
            ):
                steps = case.settings.accumulation_steps
                advice = accumulation_advice(lambda n, k: self._try_fit(case, n, k), size, steps)
                return replace(outcome, reason=f"{outcome.reason} {advice}")
        elif number == 0:
            # At the very edge, a few updates can survive where a longer run fragments memory.
            for _ in range(_RETREATS):
                if outcome.status == "out_of_memory" and size > 1:
                    self._largest[case.id] = size = size * 49 // 50
                    outcome = self._time(case, number)
        if (
            outcome.status != "ok"
            or self.bench.scenario.target is None
            or case.settings.reuse_batch
        ):
            return outcome
        return self._with_time_to_target(case, number, outcome)

    def _time(self, case: Case, number: int) -> Outcome:
        """On success, its value holds the fields of a `Trial`."""
        bench = self.bench
        job = self.trial_job(case, number)
        cards = job.ranks.each_node if job.ranks else replica_count(case.settings, bench.hardware)
        gpus = [Gpu(uuid) for uuid in bench.uuids[:cards]]
        try:
            recorder = Recorder(gpus)
            outcome = bench.run(job, recorder)
        finally:
            for gpu in gpus:
                gpu.close()
        if outcome.status != "ok":
            return outcome
        value = dict(outcome.value)
        sensed = recorder.readings(value.pop("weights"), value.pop("samples"))
        if job.ranks and job.ranks.nodes > 1:  # one node's energy is no figure for all samples
            sensed |= {"energy_joules_per_sample": None, "gpu_power_watts": None}
        value["readings"] |= sensed
        if sensed["other_gpu_processes"]:
            value["notes"].append("Another process was using the GPU, which skews every figure.")
        if sensed["throttling"]:
            value["notes"].append(f"The GPU was throttled: {', '.join(sensed['throttling'])}.")
        return replace(outcome, value=value)

    def _with_time_to_target(self, case: Case, number: int, timed: Outcome) -> Outcome:
        scenario = self.bench.scenario
        job = self.job(case, "learn", target=scenario.target, max_epochs=scenario.max_epochs)
        learned = self.bench.run(replace(job, seed=scenario.seed + number))
        if learned.status != "ok":
            return learned
        readings = dict(learned.value)
        # At the warm rate: in a first epoch of 0.3 s, starting CUDA would be all that showed.
        seconds = readings.pop("samples") * timed.value["seconds_per_sample"]
        readings["seconds_to_target"] = seconds if readings["epochs_to_target"] else None
        timed.value["readings"] |= readings
        return timed

    def _try_fit(self, case: Case, size: int, steps: int) -> Outcome:
        job = self.job(case, "fit")
        settings = job.settings | {"batch_size": size, "accumulation_steps": steps}
        return self.bench.run(replace(job, settings=settings, limit_memory=True))

    def _place(self, case: Case) -> int:
        return self._places.setdefault(case.id, len(self._places))
