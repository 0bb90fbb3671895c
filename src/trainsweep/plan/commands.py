"""Naming a command as the thing to measure, and filling in its `{NAME}` arguments."""

import json
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trainsweep.errors import InputError
from trainsweep.optimizations import BY_SETTING
from trainsweep.plan.axes import ARG_PREFIX
from trainsweep.plan.settings import AXES, DEFAULTS, Flat, idle_axes
from trainsweep.plan.workloads import WorkloadRef

SETUP_TIMEOUT = 120.0
"""Seconds for a command to reach its first forward pass, unless it is given more."""
_LAUNCHERS = ("torch.distributed", "accelerate", "deepspeed", "coverage")


def find_command(words: Sequence[str], beside: Path = Path()) -> WorkloadRef:
    """The command, to run in this folder or, if its script is only found there, in `beside`."""
    if not words or not words[0] or any("\0" in word for word in words):
        raise InputError("the command is empty. Write it after --, as in: -- python train.py")
    script, stem = _script_in(words)
    folder = beside if not Path(script).is_file() and (beside / script).is_file() else Path()
    if not shutil.which(str(folder.absolute() / words[0]) if "/" in words[0] else words[0]):
        hint = " Put python before it." if words[0].endswith(".py") else ""
        raise InputError(f"cannot run {words[0]}: there is no such program.{hint}")
    file = (folder / script if (folder / script).is_file() else folder / stem).absolute()
    return WorkloadRef(str(file), command=tuple(words), folder=str(folder.absolute()), stem=stem)


def name_of(words: Sequence[str]) -> str:
    return _script_in(words)[1]


def _script_in(words: Sequence[str]) -> tuple[str, str]:
    """The script's file, as far as the command shows it, and its stem."""
    for before, word in zip(("", *words), words, strict=False):
        if before == "-m" and not word.startswith(_LAUNCHERS):
            return f"{word.replace('.', '/')}.py", word.removesuffix(".__main__").rpartition(".")[2]
        if before == "-c" and (inner := re.search(r"[\w./-]+\.(?:py|sh)\b", word)):
            return inner[0], Path(inner[0]).stem
        if word.endswith((".py", ".sh")) and not word.startswith("-"):
            return word, Path(word).stem
    return words[0], Path(words[0]).stem


def require_placeholders(words: Sequence[str], keys: Sequence[str]) -> None:
    for key in keys:
        name = key.removeprefix(ARG_PREFIX)
        if key.startswith(ARG_PREFIX) and not any(f"{{{name}}}" in word for word in words):
            raise InputError(f"{key} would have no effect: the command has no {{{name}}} to fill.")


def filled(words: Sequence[str], settings: Flat) -> list[str]:
    """The command with each `{NAME}` that has a value replaced. Other braces stay as they are."""

    def value(found: re.Match[str]) -> str:
        given = settings.get(ARG_PREFIX + found[1], found[0])
        return given if isinstance(given, str) else json.dumps(given)

    return [re.sub(r"\{(\w+)\}", value, word) for word in words]


def args_key(settings: Flat) -> str:
    return json.dumps(sorted(item for item in settings.items() if item[0].startswith(ARG_PREFIX)))


def changes_from(own: Flat, settings: Flat) -> dict[str, Any]:
    """The settings that must be applied from outside to a script that has `own` by itself."""
    idle = idle_axes(settings)
    return {key: settings[key] for key in AXES if settings[key] != own[key] and key not in idle}


def to_apply(chosen: Flat) -> dict[str, Any]:
    """The chosen settings that the hook must apply to a script whose own are not known yet."""
    settings = {key: value for key, value in chosen.items() if key in AXES}
    if reason := outside_skip_reason({k: v for k, v in settings.items() if v != DEFAULTS[k]}):
        raise InputError(reason)
    idle = idle_axes(DEFAULTS | {"num_workers": 1} | settings)
    return {k: v for k, v in settings.items() if k not in idle and BY_SETTING[k].for_scripts}


def outside_skip_reason(changes: Mapping[str, Any], *, has_loader: bool = True) -> str | None:
    """Why these changes cannot be made to a script from outside, or None if they can."""
    for key, value in changes.items():
        kind = BY_SETTING[key]
        lacks = kind.needs_loader and not has_loader and "the script trains without a DataLoader"
        if cause := lacks or kind.script_refusal(value):
            return (
                f"{key} = {json.dumps(value)} cannot be applied from outside: {cause}. If the"
                " script has a flag for it, write {NAME} in the command, and sweep args.NAME."
            )
    return None
