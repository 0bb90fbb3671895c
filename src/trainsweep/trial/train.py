"""The epochs of `trainsweep train`, in this process or in each of torchrun's ranks."""

import contextlib
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from trainsweep.analysis.trend import Trend
from trainsweep.errors import InputError, RankFailed
from trainsweep.plan.cases import Case
from trainsweep.plan.scenario import Scenario
from trainsweep.plan.settings import DEFAULTS, from_flat
from trainsweep.plan.support import lacking, replica_count, skip_reason
from trainsweep.process import ranks
from trainsweep.process.jobs import Job, Ranks, python_command
from trainsweep.process.tasks import Train
from trainsweep.report import numbers, tensorboard
from trainsweep.report.trend import trend_sentences
from trainsweep.run.progress import EpochProgress
from trainsweep.run.request import Request
from trainsweep.run.runner import Runner
from trainsweep.runtime.machine import memory_in_use
from trainsweep.sensors.poller import Poller, mean_of_known
from trainsweep.signals import exit_status, sigterm_interrupts
from trainsweep.textfile import printable, warn
from trainsweep.training.group import hardware_of_ranks, under_torchrun
from trainsweep.training.loop import Loop
from trainsweep.training.preparation import find_device, hardware_of
from trainsweep.trial.epochs import run_epochs
from trainsweep.trial.in_process import users_code
from trainsweep.trial.interruption import Interruption
from trainsweep.trial.setup import gpu_uuids, loop_for, save_weights, with_baseline


def train(job: Job) -> None:
    """Do a `Train` task, with the job's settings laid over the workload's baseline."""
    with users_code(2):
        job = _without_lacking(with_baseline(job))
    if job.settings["reuse_batch"]:
        raise InputError("reuse_batch trains on one batch alone. It is a ceiling for `run`.")
    if job.settings["batch_size"] == "max":
        job = replace(job, settings={**job.settings, "batch_size": _largest_batch(job)})
    _start(job)


def _without_lacking(job: Job) -> Job:
    """The job without the baseline's settings that this machine lacks."""
    assert isinstance(job.task, Train)
    lacks = lacking(job.settings, hardware_of_ranks(find_device(job.device)))
    lacks = {key: warning for key, warning in lacks.items() if key not in job.task.explicit}
    warn(list(lacks.values()))
    return replace(job, settings={**job.settings, **{key: DEFAULTS[key] for key in lacks}})


def _largest_batch(job: Job) -> int:
    assert job.workload is not None
    name, baseline = job.workload.name, dict(job.settings)
    scenario = Scenario(name=name, source=name, workloads=(job.workload,), baseline=baseline)
    data = None if job.data is None else Path(job.data)
    with Runner(Request(scenario=scenario, data=data, device=job.device)) as runner:
        found = runner.batch_size(runner.plan.cases[0])
    if not isinstance(found, int):
        raise InputError(f'batch_size = "max": no batch size runs. {found.reason}')
    return found


def _start(job: Job) -> None:
    assert isinstance(job.task, Train)
    task = job.task
    settings = from_flat(job.settings)
    if settings.parallel == "ddp" and not under_torchrun():
        hardware = hardware_of(find_device(job.device))
        if reason := skip_reason(settings, hardware):
            raise InputError(reason)
        command = python_command(__name__, job.to_text())
        try:
            ranks.launch(Ranks(each_node=replica_count(settings, hardware)), command)
        except RankFailed as failure:
            if failure.code < 0:  # otherwise the rank has given its own error
                print(f"error: {failure}", file=sys.stderr)
            raise SystemExit(2 if failure.code == 2 else 1) from None
        return
    with users_code(2):
        loop = loop_for(job)
    with users_code(1):
        interruption = Interruption(loop.group)
        if loop.group.rank:
            with interruption.handled():
                for _ in run_epochs(loop, task.epochs, lambda: None, updates=task.steps):
                    pass
        else:
            _lead(job, task, loop, interruption)
        loop.group.leave()


def main() -> None:
    """The entry of a rank."""
    ranks.tie_to_launcher()
    try:
        with sigterm_interrupts():
            _start(Job.from_text(sys.argv[1]))
    except KeyboardInterrupt as interruption:
        sys.exit(exit_status(interruption))


def _lead(job: Job, task: Train, loop: Loop, interruption: Interruption) -> None:
    """Train as the rank that reports, and that saves the weights even if it is interrupted."""
    file = tensorboard.fresh_folder(Path(task.folder)) / "weights.pt"
    try:
        with interruption.handled():
            _run(job, task, loop, interruption, file)
    except KeyboardInterrupt:
        model = loop.source.workload.model
        built = [p for p in model.parameters() if not nn.parameter.is_lazy(p)]
        if any(weight.isnan().any() for weight in built):
            said = "The weights have turned NaN, so they are not saved."
        else:
            save_weights(model, file)
            said = f"Weights: {printable(file)}"
        print(f"Interrupted after {loop.updates:,} steps. {said}", file=sys.stderr)
        raise
    for note in loop.notes():
        if note not in loop.warnings:
            print(f"note: {note}", file=sys.stderr)
    print(f"Weights: {printable(file)}", file=sys.stderr)


def _run(job: Job, task: Train, loop: Loop, interruption: Interruption, file: Path) -> None:
    assert job.workload is not None
    source, folder = loop.source, file.parent
    score_name = getattr(source.workload.score, "__name__", "").replace("<lambda>", "") or "score"
    print(printable(f"{Case(job.workload, loop.settings).id} on {source.device}"), file=sys.stderr)
    warn(loop.warnings)
    if source.epoch_samples is None and not task.steps:
        print(
            "The data has no length: if it never ends, give the workload steps_per_epoch.",
            file=sys.stderr,
        )
    poller, each = Poller(gpu_uuids(loop)), source.epoch_updates
    total = min(
        filter(None, [task.steps, each and task.epochs and each * task.epochs]), default=None
    )
    of_epochs, of_steps = f"/{task.epochs}" if task.epochs else "", f"/{total:,}" if total else ""
    number, validating, trend = 1, False, _TrendOfLoop()

    def describe() -> str:
        place = f"step {loop.updates:,}{of_steps}, in epoch {number}"
        return f"{place}: validating" if validating else place

    def step(batch: Any) -> Tensor:
        trend.after_step(loop.updates)
        with interruption.held():
            return loop.step(batch)

    def save() -> None:
        nonlocal validating
        validating = True
        save_weights(source.workload.model, file)

    with (
        contextlib.closing(tensorboard.Curves(folder)) as curves,
        poller.in_background(),
        EpochProgress(total) as progress,
    ):
        hint = f"Curves: tensorboard --logdir {folder}" if curves.written else tensorboard.MISSING
        progress.note(hint)
        for epoch in run_epochs(
            loop,
            task.epochs,
            lambda: progress.advance_to(loop.updates, describe),
            updates=task.steps,
            step=step,
            before_validation=save,
        ):
            number, validating, trend.last = epoch.number + 1, False, None
            polls = poller.between(epoch.began, epoch.ended)
            busy = mean_of_known(gpu.utilization for poll in polls for gpu in poll.gpus)
            values: dict[str, float | None] = {"loss": epoch.loss}
            values |= {} if epoch.score is None else {score_name: epoch.score}
            curves.add(
                epoch.number,
                values | {"samples_per_second": epoch.samples_per_second, "gpu_utilization": busy},
            )
            parts = [f"{key} {numbers.fixed(value, '{:.4f}')}" for key, value in values.items()]
            parts.append(f"{numbers.rate(epoch.samples_per_second)} samples/s")
            if tokens := source.workload.tokens_per_sample:
                parts.append(f"{numbers.rate(epoch.samples_per_second * tokens)} tokens/s")
            parts.append(f"GPU {numbers.fixed(busy, '{:.0f}%')}")
            progress.result(f"epoch {epoch.number}{of_epochs}  {'  '.join(parts)}")
    warn(trend_sentences(trend.findings()).values())


class _TrendOfLoop(Trend):
    last: float | None = None
    """When the step before began. None after an epoch, whose validation is left out."""
    _seconds = _next = 0.0

    def after_step(self, updates: int) -> None:
        now = time.monotonic()
        self._seconds, self.last = self._seconds + now - (self.last or now), now
        if self._seconds >= self._next:
            self._next = self._seconds + 0.2
            self.add_steps(self._seconds, updates, {"step": self._seconds})
            self.add_memory(self._seconds, memory_in_use())
