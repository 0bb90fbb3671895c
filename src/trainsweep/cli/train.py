"""`trainsweep train`."""

import contextlib
import sys
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from trainsweep.cli.options import Data, Device, OneValue, WorkloadName
from trainsweep.errors import InputError
from trainsweep.textfile import printable

if TYPE_CHECKING:
    from trainsweep.measure.jobs import Job
    from trainsweep.training.loop import Loop


def train(
    workload: WorkloadName,
    settings: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A scenario, whose [baseline] is used.")
    ] = None,
    overrides: OneValue = None,
    epochs: Annotated[int, typer.Option(metavar="N", min=1, help="Passes over the data.")] = 1,
    data: Data = None,
    logdir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="For curves and weights. By default a new one in runs/."),
    ] = None,
    device: Device = "auto",
    seed: Annotated[int, typer.Option(metavar="N", min=0, help="Seeds weights and order.")] = 0,
) -> None:
    """Train for real with any settings, validate after each epoch, and save the weights."""
    from trainsweep.cli.in_process import chosen_settings, users_code, workload_job

    job = workload_job(workload, chosen_settings(settings, overrides or ()), data, device, seed)
    from trainsweep.measure.setup import loop_for, with_baseline
    from trainsweep.report.tensorboard import fresh_folder

    with users_code(2):
        job = with_baseline(job)
    if job.settings["reuse_batch"]:
        raise InputError("reuse_batch trains on one batch alone. It is a ceiling for `run`.")
    if job.settings["batch_size"] == "max":
        job = replace(job, settings=job.settings | {"batch_size": _largest_batch(job)})
    with users_code(2):
        loop = loop_for(job)
    assert job.workload is not None
    name = f"{Path(job.workload.file).stem}-{datetime.now():%Y%m%d-%H%M%S}"
    folder = fresh_folder(logdir or Path("runs") / name)
    with users_code(1):
        _run(job, loop, epochs, folder)


def _largest_batch(job: "Job") -> int:
    from trainsweep.measure.bench import Bench, Request
    from trainsweep.measure.runner import Runner
    from trainsweep.plan.scenario import Scenario

    assert job.workload is not None
    name = job.workload.name
    scenario = Scenario(name=name, source=name, workloads=(job.workload,), baseline=job.settings)
    data = None if job.data is None else Path(job.data)
    with Bench(Request(scenario=scenario, data=data, device=job.device)) as bench:
        found = Runner(bench).batch_size(bench.cases[0])
    if not isinstance(found, int):
        raise InputError(f'batch_size = "max": no batch size runs. {found.reason}')
    return found


def _run(job: "Job", loop: "Loop", epochs: int, folder: Path) -> None:
    from trainsweep.measure.epochs import run_epochs
    from trainsweep.measure.progress import EpochProgress
    from trainsweep.measure.setup import card_uuids, save_weights
    from trainsweep.plan.cases import Case
    from trainsweep.report import numbers, tensorboard
    from trainsweep.sensors.utilization import UtilizationLog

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
