"""Taking a user's command from after `--`."""

import os
from pathlib import Path
from typing import Any

import typer
from typer.core import TyperCommand

from trainsweep import suite
from trainsweep.errors import InputError

_KEY = "trainsweep.command"


class TakesCommand(TyperCommand):
    """What follows `--` is a command, unless it is what the usual argument would be."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--" in args:
            before, after = args[: args.index("--")], args[args.index("--") + 1 :]
            against = any(word.partition("=")[0] == "--against" for word in before)
            if after and (against or self.name != "gate") and not _is_argument(after):
                ctx.meta[_KEY], args = after, before
        return super().parse_args(ctx, args)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND...]"]


def command_of(ctx: typer.Context) -> tuple[str, ...]:
    return tuple(ctx.meta.get(_KEY, ()))


def _is_argument(words: list[str]) -> bool:
    """Whether the words are one scenario or workload."""
    if len(words) > 1:
        return False
    word = words[0]
    if word in suite.scenarios() or word in suite.workloads() or word.endswith(".toml"):
        return True
    if "/" in word and os.access(word, os.X_OK) and Path(word).is_file():
        with Path(word).open("rb") as file:
            start = file.read(2**20)
        return b"def workload" in start or not start.startswith((b"#!", b"\x7fELF"))
    return word.endswith(".py") or ".py:" in word or Path(word).is_file()


def require_one(workload: str | None, command: tuple[str, ...]) -> None:
    if (workload is None) != bool(command):
        both = ", and not both" if command else ""
        raise InputError(f"give a workload, or a command as in `-- python train.py`{both}.")
