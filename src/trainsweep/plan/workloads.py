"""Naming a workload, and what is known of it without importing torch."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainsweep import suite
from trainsweep.errors import InputError, choices_hint
from trainsweep.textfile import expand_home

DEFAULT_FUNCTION = "workload"


@dataclass(frozen=True)
class WorkloadRef:
    """The function that builds a workload. Built-in ones are files like any other.

    With a `command`, it is a user's own program instead, and `file` is its script.
    """

    file: str
    function: str = DEFAULT_FUNCTION
    command: tuple[str, ...] = ()
    folder: str = ""
    """Where the command runs."""
    stem: str = ""

    @property
    def name(self) -> str:
        stem = self.stem or Path(self.file).stem
        return stem if self.function == DEFAULT_FUNCTION else f"{stem}:{self.function}"


@dataclass(frozen=True)
class WorkloadFacts:
    """What a child process found by building the workload once."""

    baseline: Mapping[str, Any]
    arg_defaults: Mapping[str, Any]
    data: Mapping[str, Any]
    shuffled: bool = True
    evidence: Mapping[str, Any] = field(default_factory=dict)
    """By setting: what its optimisation detected, or False where it does not apply."""
    has_score: bool = False
    has_epochs: bool = True
    code: str | None = None
    """A hash of the user's files that it imports."""
    files: Mapping[str, str] = field(default_factory=dict)
    """The hash of each, by its path."""
    supplied: Sequence[str] = ()
    """Which of `data`, `settings` and `device` its function takes as parameters."""
    baselines_by_args: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """A command's own settings under each set of `args`, by `args_key`."""


def names_workload(text: str) -> bool:
    return text in suite.workloads() or text.endswith(".py") or ".py:" in text


def split_workload(text: str) -> tuple[str, str]:
    """Split `file.py:function` into the file (or built-in name) and the function's name."""
    if text.endswith(".py") or ".py:" not in text:
        return text, DEFAULT_FUNCTION
    name, _, function = text.rpartition(":")
    return name, function or DEFAULT_FUNCTION


def find_workload(text: str, folder: Path, where: str) -> WorkloadRef:
    """Resolve a built-in name, `file.py` or `file.py:function`."""
    built_in = suite.workloads()
    if text in built_in:
        return WorkloadRef(str(built_in[text]))
    if not names_workload(text):
        hint = choices_hint(text, [*built_in, "FILE.py", "FILE.py:FUNCTION"])
        raise InputError(f'{where} is "{text}", which is not a workload. {hint}')
    name, function = split_workload(text)
    file = folder / expand_home(name)
    if not os.path.isfile(file):  # noqa: PTH113 - `Path` raises on a name that is too long
        raise InputError(f'{where} is "{text}", but there is no file {file}.')
    return WorkloadRef(str(file.absolute()), function)
