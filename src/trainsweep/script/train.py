"""`train` for a command: the real run, with settings applied from outside."""

import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trainsweep.errors import InputError
from trainsweep.hook.link import HookConfig, Link
from trainsweep.plan import commands
from trainsweep.plan.scenario import read_command, read_texts
from trainsweep.plan.scenario_file import read_single_overrides
from trainsweep.plan.settings import read_baseline
from trainsweep.plan.toml import read_toml
from trainsweep.script.command import Command
from trainsweep.script.reports import Reports
from trainsweep.sensors.containers import available_memory
from trainsweep.textfile import printable, warn


def train_command(
    words: Sequence[str], file: Path | None, overrides: Sequence[str], variables: Mapping[str, str]
) -> int:
    """Run the command to its end, and return its exit status."""
    chosen: dict[str, Any] = {}
    if file is not None:
        document = read_toml(file)
        chosen, tuned = read_baseline(document, str(file)), read_texts(document, "command", file)
        if not words and (own := read_command(document, file)):
            os.chdir(own.folder)
            words = own.command
        elif tuned and (other := commands.name_of(tuned)) != commands.name_of(words):
            warn(
                [f"{file} is for {other}, not {commands.name_of(words)}. It is used all the same."]
            )
    if not words:
        raise InputError("give a workload, or a command as in `-- python train.py`.")
    chosen |= read_single_overrides(overrides, for_command=True)
    commands.require_placeholders(words, list(chosen))
    settings = commands.to_apply(chosen)
    if settings.get("reuse_batch"):
        raise InputError("reuse_batch is a ceiling to measure, and no way to train.")
    config = HookConfig("train", settings, options={"free_bytes": available_memory()})
    with tempfile.TemporaryDirectory(prefix="trainsweep-") as folder:
        link = Link.create(Path(folder), config)
        child, reports, command = (
            Command(link, variables),
            Reports(link),
            commands.filled(words, chosen),
        )
        child.start(command)
        for _ in child.running(1.0):
            reports.read()
            _say(reports.news(command))
        reports.read()
        link.close()
    _say(reports.news(command, finally_=True))
    if settings and reports.settled["settings"] is None and not child.status:
        _say(["no training was seen, so no setting took effect."])
    return child.status


def _say(warnings: Sequence[str]) -> None:
    for warning in warnings:
        print(f"trainsweep: warning: {printable(warning)}", file=sys.stderr)
