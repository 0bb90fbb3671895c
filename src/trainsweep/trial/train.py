"""The epochs of `trainsweep train`, in this process or in each of torchrun's ranks."""

import contextlib
import sys
from dataclasses import replace
from pathlib import Path

from trainsweep.errors import InputError, RankFailed
from trainsweep.plan.cases import Case
from trainsweep.plan.scenario import Scenario
from trainsweep.plan.settings import from_flat
from trainsweep.plan.support import obstacle, replica_count
from trainsweep.process import ranks
from trainsweep.process.jobs import Job, Ranks, python_command
from trainsweep.process.tasks import Train
from trainsweep.report import numbers, tensorboard
from trainsweep.run.progress import EpochProgress
from trainsweep.run.request import Request
from trainsweep.run.runner import Runner
from trainsweep.sensors.poller import Poller, mean_of_known
from trainsweep.textfile import printable
from trainsweep.training.group import under_torchrun
from trainsweep.training.loop import Loop
from trainsweep.training.preparation import find_device, hardware_of
from trainsweep.trial.epochs import run_epochs
from trainsweep.trial.in_process import users_code
from trainsweep.trial.setup import card_uuids, loop_for, save_weights, with_baseline


def train(job: Job) -> None:
    """Do a `Train` task, with the job's settings laid over the workload's baseline."""
    with users_code(2):
        job = with_baseline(job)
    if job.settings["reuse_batch"]:
        raise InputError("reuse_batch trains on one batch alone. It is a ceiling for `run`.")
    if job.settings["batch_size"] == "max":
        job = replace(job, settings={**job.settings, "batch_size": _largest_batch(job)})
    _start(job)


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
    epochs, folder = job.task.epochs, Path(job.task.folder)
    settings = from_flat(job.settings)
    if settings.parallel == "ddp" and not under_torchrun():
        hardware = hardware_of(find_device(job.device))
        if reason := obstacle(settings, hardware):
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
        if loop.group.rank:
            for _ in run_epochs(loop, epochs, lambda: None):
                pass
        else:
            _run(job, loop, epochs, tensorboard.fresh_folder(folder))
        loop.group.leave()


def main() -> None:
    """The entry of a rank."""
    ranks.tie_to_launcher()
    try:
        _start(Job.from_text(sys.argv[1]))
    except KeyboardInterrupt:
        sys.exit(130)


def _run(job: Job, loop: Loop, epochs: int, folder: Path) -> None:
    assert job.workload is not None
    source = loop.source
    score_name = getattr(source.workload.score, "__name__", "").replace("<lambda>", "") or "score"
    print(printable(f"{Case(job.workload, loop.settings).id} on {source.device}"), file=sys.stderr)
    if source.epoch_samples is None:
        print(
            "The data has no length: if it never ends, give the workload steps_per_epoch.",
            file=sys.stderr,
        )
    poller = Poller(card_uuids(loop))
    with (
        contextlib.closing(tensorboard.Curves(folder)) as curves,
        poller.in_background(),
        EpochProgress(source.epoch_samples and source.epoch_samples * epochs) as progress,
    ):
        hint = f"Curves: tensorboard --logdir {folder}" if curves.written else tensorboard.MISSING
        progress.note(hint)
        for epoch in run_epochs(loop, epochs, lambda: progress.advance_to(loop.samples)):
            polls = poller.between(epoch.began, epoch.ended)
            busy = mean_of_known(gpu.utilization for poll in polls for gpu in poll.gpus)
            values: dict[str, float | None] = {"loss": epoch.loss}
            values |= {} if epoch.score is None else {score_name: epoch.score}
            curves.add(
                epoch.number,
                values | {"samples_per_second": epoch.samples_per_second, "gpu_utilization": busy},
            )
            save_weights(source.workload.model, folder / "weights.pt")
            parts = [f"{key} {numbers.fixed(value, '{:.4f}')}" for key, value in values.items()]
            parts.append(f"{numbers.rate(epoch.samples_per_second)} samples/s")
            if tokens := source.workload.tokens_per_sample:
                parts.append(f"{numbers.rate(epoch.samples_per_second * tokens)} tokens/s")
            parts.append(f"GPU {numbers.fixed(busy, '{:.0f}%')}")
            progress.result(f"epoch {epoch.number}/{epochs}  {'  '.join(parts)}")
    for note in loop.notes():
        print(f"note: {note}", file=sys.stderr)
    print(f"Weights: {printable(folder / 'weights.pt')}", file=sys.stderr)
