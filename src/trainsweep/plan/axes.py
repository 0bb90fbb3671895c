"""The values that each setting may take, read as people write them."""

import json
import math
from collections.abc import Callable
from typing import Any

from trainsweep.errors import InputError, choices_hint

ARG_PREFIX = "args."
Reader = Callable[[Any], Any]


class BadValue(Exception):
    """The message completes the sentence 'KEY is VALUE, ...'."""


def whole_number(least: int, word: str | None = None, most: int = 2**31 - 1) -> Reader:
    def read(value: Any) -> int | str:
        if isinstance(value, str):
            value = value.strip().lower()
            if value == word:
                return str(value)
            value = int(value) if value.isdecimal() else value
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


# In the order that case ids use.
AXES: dict[str, Reader] = {
    "batch_size": whole_number(1, "max"),
    "accumulation_steps": whole_number(1),
    "num_workers": whole_number(0, most=1024),
    "prefetch_factor": whole_number(1),
    "pin_memory": flag,
    "persistent_workers": flag,
    "transform_on": one_of("cpu", "device"),
    "data_on": one_of("cpu", "device"),
    "amp": one_of("off", "fp16", "bf16"),
    "tf32": flag,
    "channels_last": flag,
    "cudnn_benchmark": flag,
    "fused_optimizer": flag,
    "compile": flag,
    "cuda_graph": flag,
    "sleep_on_sync": flag,
    "parallel": one_of("none", "dp", "ddp"),
    "devices": whole_number(1, "all"),
    "reuse_batch": flag,
}
PRECISION_AXES = ("amp", "tf32")
BATCH_AXES = ("batch_size", "accumulation_steps")


def checked(read: Reader, value: Any, where: str) -> Any:
    """The value as `read` understands it, or an error that starts with `where`."""
    try:
        return read(value)
    except BadValue as problem:
        shown = json.dumps(value, ensure_ascii=False, default=str)
        raise InputError(f"{where} is {shown}, {problem}") from None


def reader_for(key: str, where: str) -> Reader:
    if key.startswith(ARG_PREFIX) and key.removeprefix(ARG_PREFIX).isidentifier():
        return argument
    if key in (
        "repeats",
        "budget",
        "seed",
        "data",
        "min_time",
        "timeout",
        "setup_timeout",
        "target",
    ):
        raise InputError(f"{where} is not a setting. It goes at the top of a scenario file.")
    if key not in AXES:
        raise InputError(f"{where} is not a setting. {choices_hint(key, [*AXES, 'args.NAME'])}")
    return AXES[key]
