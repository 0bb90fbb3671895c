"""`trainsweep train`."""

from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from trainsweep.cli.after_dashes import command_of, require_one
from trainsweep.cli.options import Data, Device, OneValue, WorkloadUnlessCommand, option
from trainsweep.errors import InputError


def train(
    ctx: typer.Context,
    workload: WorkloadUnlessCommand = None,
    settings: Annotated[
        Path | None, option("FILE", "A scenario, for its [baseline] and data.")
    ] = None,
    overrides: OneValue = None,
    epochs: Annotated[
        int | None, option("N", "Passes over the data. By default 1, or as --steps needs.", min=1)
    ] = None,
    steps: Annotated[int | None, option("N", "Stop after this many updates.", min=1)] = None,
    data: Data = None,
    logdir: Annotated[
        Path | None, option("DIR", "For curves and weights. By default a new one in runs/.")
    ] = None,
    device: Device = "auto",
    seed: Annotated[int, option("N", "Seeds weights and order.", min=0)] = 0,
) -> None:
    """Train for real with any settings: a workload in our loop, or your own command after --."""
    command = command_of(ctx)
    if workload is None:
        from trainsweep.run.command_target import device_variables
        from trainsweep.script.train import train_command

        if epochs or steps or data or logdir or seed:
            raise InputError(
                "--epochs, --steps, --data, --logdir and --seed are only for a workload."
            )
        raise typer.Exit(
            train_command(command, settings, overrides or (), device_variables(device))
        )
    require_one(workload, command)
    from trainsweep.plan.scenario_file import read_overrides
    from trainsweep.plan.workloads import split_workload
    from trainsweep.process.tasks import Train
    from trainsweep.trial.in_process import workload_job

    name = f"{Path(split_workload(workload)[0]).stem}-{datetime.now():%Y%m%d-%H%M%S}"
    folder, explicit = str(logdir or Path("runs") / name), list(read_overrides(overrides or ()))
    task = Train(epochs or (None if steps else 1), folder, steps, explicit)
    job = workload_job(
        task, workload, overrides or (), data, settings=settings, device=device, seed=seed
    )
    from trainsweep.trial.train import train  # last, so that wrong input does not wait for torch

    train(job)
