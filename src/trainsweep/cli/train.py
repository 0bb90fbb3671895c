"""`trainsweep train`."""

from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trainsweep.cli.options import Data, Device, OneValue, WorkloadName
from trainsweep.errors import InputError

if TYPE_CHECKING:
    from trainsweep.process.jobs import Job


def train(
    workload: WorkloadName,
    settings: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A scenario, for its [baseline] and data.")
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
    from trainsweep.trial.in_process import users_code, workload_job

    job = workload_job(workload, overrides or (), data, settings=settings, device=device, seed=seed)
    from trainsweep.trial.setup import with_baseline

    with users_code(2):
        job = with_baseline(job)
    if job.settings["reuse_batch"]:
        raise InputError("reuse_batch trains on one batch alone. It is a ceiling for `run`.")
    if job.settings["batch_size"] == "max":
        job = replace(job, settings=job.settings | {"batch_size": _largest_batch(job)})
    from trainsweep.trial.train import start

    assert job.workload is not None
    name = f"{Path(job.workload.file).stem}-{datetime.now():%Y%m%d-%H%M%S}"
    start(job, epochs, logdir or Path("runs") / name)


def _largest_batch(job: "Job") -> int:
    from trainsweep.plan.scenario import Scenario
    from trainsweep.run.plan import Bench, Request
    from trainsweep.run.runner import Runner

    assert job.workload is not None
    name = job.workload.name
    scenario = Scenario(name=name, source=name, workloads=(job.workload,), baseline=job.settings)
    data = None if job.data is None else Path(job.data)
    with Bench(Request(scenario=scenario, data=data, device=job.device)) as bench:
        found = Runner(bench).batch_size(bench.cases[0])
    if not isinstance(found, int):
        raise InputError(f'batch_size = "max": no batch size runs. {found.reason}')
    return found
