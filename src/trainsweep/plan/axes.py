"""The description of a setting (`Axis`), and readers that parse and check its values."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

from trainsweep.errors import InputError, choices_hint

ARG_PREFIX = "args."
_LONGEST_SHOWN = 80
Reader = Callable[[Any], Any]


class Change(Enum):
    """What a setting changes about a training, from the least to the most."""

    SPEED = "Changes speed only"
    PRECISION = "Changes precision"
    LEARNING = "Changes what is learned"
    UNRANKED = "Not ranked"
    """It is not real training, or is not known to be."""


@dataclass(frozen=True)
class Axis:
    """One entry in the table of settings."""

    read: Reader
    changes: Change
    help: str
    idle_if: Callable[[Mapping[str, Any]], bool] | None = None
    """Whether the other settings leave it without effect."""
    feeds: bool = False
    """Whether it decides only how batches reach the step, which tells what to check of it."""


class BadValue(Exception):
    """The message completes the sentence 'KEY is VALUE, ...'."""


def whole_number(least: int, word: str | None = None, most: int = 2**31 - 1) -> Reader:
    def read(value: Any) -> int | str:
        if isinstance(value, str):
            value = value.strip().lower()
            if value == word:
                return str(value)
            value = int(value) if value.isdecimal() and len(value) < 100 else value
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
            alternative = f', or "{word}"' if word else ""
            raise BadValue(f"but it must be a whole number from {least} up{alternative}.")
        if value > most:
            raise BadValue(f"but it may be at most {most}.")
        return int(value)

    return read


def number(above: float = -math.inf) -> Reader:
    def read(value: Any) -> float:
        try:
            result = float(value)
        except (TypeError, ValueError, OverflowError):
            result = math.nan
        if isinstance(value, bool) or not above < result < math.inf:
            bound = f" above {above:g}" if above > -math.inf else ""
            raise BadValue(f"but it must be a number{bound}.")
        return result

    return read


def one_of(*choices: str) -> Reader:
    def read(value: Any) -> str:
        if isinstance(value, str) and value.strip().lower() in choices:
            return value.strip().lower()
        raise BadValue(f"which is not a valid value. {choices_hint(value, choices)}")

    return read


def flag(value: Any) -> bool:
    if isinstance(value, bool):
        return value
    if isinstance(value, str) and value.strip().lower() in ("true", "false"):
        return value.strip().lower() == "true"
    raise BadValue("but it must be true or false.")


def argument(value: Any) -> bool | int | float | str:
    if isinstance(value, bool | int | str) or (isinstance(value, float) and math.isfinite(value)):
        return value
    raise BadValue("but a workload's argument must be a finite number, a string, true or false.")


NUMBERS: dict[str, Reader] = {
    "repeats": whole_number(1),
    "budget": number(above=0),
    "max_repeats": whole_number(1),
    "seed": whole_number(0),
    "min_time": number(above=0),
    "timeout": number(above=0),
    "setup_timeout": number(above=0),
    "target": number(),
    "max_epochs": whole_number(1),
}
"""The readers of the numbers at the top of a scenario file."""


def checked(read: Reader, value: Any, where: str) -> Any:
    """Return `read(value)`, or raise an `InputError` that starts with `where`."""
    try:
        return read(value)
    except BadValue as problem:
        shown = json.dumps(value, ensure_ascii=False, default=str)
        shown = shown if len(shown) <= _LONGEST_SHOWN else f"{shown[:_LONGEST_SHOWN]}..."
        raise InputError(f"{where} is {shown}, {problem}") from None
