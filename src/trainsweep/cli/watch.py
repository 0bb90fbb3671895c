"""`trainsweep watch`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from trainsweep.errors import InputError


def watch(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")],
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write JSON there.")] = None,
    logdir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write TensorBoard curves.")
    ] = None,
    interval: Annotated[
        float, typer.Option(metavar="SECONDS", min=0.25, help="Between lines of readings.")
    ] = 2,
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
