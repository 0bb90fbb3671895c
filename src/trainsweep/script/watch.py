"""Running a command under watch: live lines while it runs, and its readings at the end."""

import contextlib
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from trainsweep.hook.link import HookConfig, Link
from trainsweep.report import tensorboard
from trainsweep.result.header import Document
from trainsweep.result.readings import Readings
from trainsweep.script.command import Command
from trainsweep.script.log import Log
from trainsweep.script.reports import Reports
from trainsweep.sensors.machine import describe_host
from trainsweep.sensors.processes import ProcessTree
from trainsweep.textfile import warn

POLL_SECONDS = 0.25


def watch_command(command: Sequence[str], interval: float, logdir: Path | None) -> Document:
    """Run the command to its end, print what held it back, and return all that was read."""
    timeline: list[Readings] = []
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="trainsweep-")))
        link = stack.enter_context(contextlib.closing(Link.create(folder, HookConfig("watch"))))
        child, log = Command(link), Log(reports := Reports(link))
        curves = logdir and stack.enter_context(contextlib.closing(tensorboard.Curves(logdir)))
        tree = ProcessTree(child.start(command))
        shown, own_seconds = 0, time.process_time()
        for _ in child.running(POLL_SECONDS):
            log.read(tree)
            if log.polls[-1].time - log.polls[shown].time >= interval:
                timeline.append(log.between(shown, len(log.polls) - 1))
                shown = len(log.polls) - 1
                with contextlib.suppress(OSError):  # a closed terminal must not orphan the command
                    print(_live_line(timeline[-1]), file=sys.stderr, flush=True)
                    warn(reports.news(command))
                    if curves:
                        curves.add(round(timeline[-1]["seconds"]), timeline[-1])
        own_cores = (time.process_time() - own_seconds) / (time.monotonic() - log.polls[0].time)
        document = log.summary()

    from trainsweep.report.blocks import plain_text  # these take a while, and can wait till now
    from trainsweep.report.watch import verdict, watch_blocks

    used = [c.capability[0] for c in log.gpus if c.capability and c.name in document["gpus"]]
    gpus = {"gpu": document["used_gpu"], "gpus": document["gpus"]}
    machine = describe_host() | gpus | {"compute_capability": min(used, default=None)}
    document |= verdict(document, machine)
    sys.stderr.write(f"\n{plain_text(watch_blocks(document, bool(log.gpus), command))}")
    return document | {"exit_status": child.status, "watch_cores": own_cores, "timeline": timeline}


def _live_line(readings: Readings) -> str:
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
        {
            "steps_per_second": "{:,.1f} steps/s",
            "batches_per_second": "{:,.1f} batches/s",
            "data_wait_share": "{:.0%} waiting",
        },
    )
    parts = (
        ", ".join(text.format(values[k]) for k, text in group.items() if values[k] is not None)
        for group in groups
    )
    return f"[watch {readings['seconds']:.0f} s] {' | '.join(filter(None, parts))}"
