"""`trainsweep watch`."""

import contextlib
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from trainsweep.errors import InputError
from trainsweep.textfile import printable

_POLL_SECONDS = 0.25


def watch(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")],
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write JSON there.")] = None,
    logdir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write TensorBoard curves.")
    ] = None,
    interval: Annotated[
        float, typer.Option(metavar="SECONDS", min=_POLL_SECONDS, help="Between lines of readings.")
    ] = 2,
) -> None:
    """Run a command unchanged, show its GPU, CPU and loader load, and name its bottleneck."""
    if sys.platform != "linux":
        raise InputError("Watching needs Linux or WSL2.")
    from trainsweep.report import tensorboard
    from trainsweep.result.files import require_writable, strict_json, write_text
    from trainsweep.script.command import Command
    from trainsweep.script.log import Log
    from trainsweep.sensors.machine import usable_cores
    from trainsweep.sensors.processes import ProcessTree

    if out:
        require_writable(out)
    if logdir and not tensorboard.is_installed():
        raise InputError(tensorboard.MISSING)
    logdir = logdir and tensorboard.fresh_folder(logdir)
    timeline: list[dict[str, Any]] = []
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="trainsweep-")))
        child = Command(folder)
        log = Log(folder)
        curves = logdir and stack.enter_context(contextlib.closing(tensorboard.Curves(logdir)))
        try:
            tree = ProcessTree(child.start(command))
        except OSError as error:
            print(f"error: cannot run {printable(command[0])}: {error.strerror}.", file=sys.stderr)
            raise typer.Exit(127 if isinstance(error, FileNotFoundError) else 126) from None
        shown, own_seconds = 0, time.process_time()
        for _ in child.running(_POLL_SECONDS):
            log.read(tree)
            if log.moments[-1].time - log.moments[shown].time >= interval:
                timeline.append(log.between(shown, len(log.moments) - 1))
                shown = len(log.moments) - 1
                with contextlib.suppress(OSError):  # a closed terminal must not orphan the command
                    print(_live_line(timeline[-1]), file=sys.stderr, flush=True)
                    if curves:
                        curves.add(round(timeline[-1]["seconds"]), timeline[-1])
        own_cores = (time.process_time() - own_seconds) / (time.monotonic() - log.moments[0].time)
        document = log.summary()

    from trainsweep.report.blocks import plain_text  # these take a while, and can wait till now
    from trainsweep.report.watch import verdict, watch_blocks

    used = [c.capability[0] for c in log.cards if c.capability and c.name in document["gpus"]]
    document |= verdict(document, usable_cores(), min(used, default=None))
    sys.stderr.write(f"\n{plain_text(watch_blocks(document, bool(log.cards)))}")
    if out:
        rest = {"exit_status": child.status, "watch_cores": own_cores, "timeline": timeline}
        write_text(out, strict_json(document | rest, indent=1) + "\n")
    raise typer.Exit(child.status)


def _live_line(readings: Mapping[str, Any]) -> str:
    memory = readings["gpu_memory_bytes"]
    values = {**readings, "gibibytes": memory and memory / 2**30}
    groups = (
        {
            "gpu_utilization": "GPU {:.0f}%",
            "gibibytes": "{:.1f} GiB",
            "gpu_temperature_celsius": "{}°C",
            "gpu_power_watts": "{:.0f} W",
            "gpu_processes": "{} on it",
        },
        {"cpu_cores": "CPU {:.1f} cores", "processes": "{} proc."},
        {"batches_per_second": "{:,.1f} batches/s", "data_wait_share": "{:.0%} waiting"},
    )
    parts = (
        ", ".join(
            form.format(values[key]) for key, form in group.items() if values[key] is not None
        )
        for group in groups
    )
    return f"[watch {readings['seconds']:.0f} s] {' | '.join(filter(None, parts))}"
