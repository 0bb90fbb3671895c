"""The epochs of `trainsweep train`, in this process or in each of torchrun's ranks."""

import contextlib
import sys
from pathlib import Path
from typing import Any

import typer

from trainsweep.errors import InputError, RankFailed
from trainsweep.plan.cases import Case
from trainsweep.plan.settings import from_flat
from trainsweep.plan.support import obstacle, replica_count
from trainsweep.process import ranks
from trainsweep.process.jobs import Job, Ranks, python_command
from trainsweep.report import numbers, tensorboard
from trainsweep.run.progress import EpochProgress
from trainsweep.sensors.utilization import UtilizationLog
from trainsweep.textfile import printable
from trainsweep.training.group import under_torchrun
from trainsweep.training.loop import Loop
from trainsweep.training.preparation import find_device, hardware_of
from trainsweep.trial.epochs import run_epochs
from trainsweep.trial.in_process import users_code
from trainsweep.trial.setup import card_uuids, loop_for, save_weights


def start(job: Job, epochs: int, folder: Path) -> None:
    settings = from_flat(job.settings)
    if settings.parallel == "ddp" and not under_torchrun():
        hardware = hardware_of(find_device(job.device))
        if reason := obstacle(settings, hardware):
            raise InputError(reason)
        command = python_command(__name__, job.to_json(), str(epochs), str(folder))
        try:
            ranks.launch(Ranks(each_node=replica_count(settings, hardware)), command)
        except RankFailed as failure:
            if failure.code < 0:  # otherwise the rank has given its own error
                print(f"error: {failure}", file=sys.stderr)
            raise typer.Exit(2 if failure.code == 2 else 1) from None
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
        start(Job.from_json(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
    except typer.Exit as ending:
        sys.exit(ending.exit_code)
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
    with (
        contextlib.closing(tensorboard.Curves(folder)) as curves,
        UtilizationLog(card_uuids(loop)) as utilization,
        EpochProgress(source.epoch_samples and source.epoch_samples * epochs) as progress,
    ):
        hint = f"Curves: tensorboard --logdir {folder}" if curves.written else tensorboard.MISSING
        progress.note(hint)
        for epoch in run_epochs(loop, epochs, lambda: progress.advance_to(loop.samples)):
            busy = utilization.mean(epoch.began, epoch.ended)
            values: dict[str, Any] = {"loss": epoch.loss}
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
