"""`trainsweep watch`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from trainsweep.cli.options import option
from trainsweep.errors import InputError


def watch(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")],
    out: Annotated[Path | None, option("FILE", "Write JSON there.")] = None,
    logdir: Annotated[Path | None, option("DIR", "Write TensorBoard curves.")] = None,
    interval: Annotated[float, option("SECONDS", "Between lines of readings.", min=0.25)] = 2,
) -> None:
    """Run a command unchanged, show its GPU, CPU and loader load, and name its bottleneck."""
    if sys.platform != "linux":
        raise InputError("Watching needs Linux or WSL2.")
    from trainsweep.report import tensorboard
    from trainsweep.result.files import require_writable, strict_json, write_text
    from trainsweep.script.watch import watch_command

    if out:
        require_writable(out)
    if logdir and not tensorboard.is_installed():
        raise InputError(tensorboard.MISSING)
    logdir = logdir and tensorboard.fresh_folder(logdir)
    document = watch_command(command, interval, logdir)
    if out:
        write_text(out, strict_json(document, indent=1) + "\n")
    raise typer.Exit(document["exit_status"])
