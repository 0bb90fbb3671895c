"""Taking typed fields from JSON that may be anything."""

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from trainsweep.plan.axes import BadValue
from trainsweep.plan.settings import AXES, DEFAULTS

_NUMBERS, _PLAIN = (int, float), (int, float, str)
_LARGEST = 1e300


class Malformed(Exception):
    pass


def get(parent: Any, key: str, kind: type, default: Any = None) -> Any:
    """Return `parent[key]`, checked to be a `kind`. With a default, it may be absent or null."""
    if not isinstance(parent, dict):
        raise Malformed(f'where "{key}" belongs, there is no object')
    value = parent.get(key)
    if value is None and default is not None:
        return default
    if not isinstance(value, kind):
        raise Malformed(f'"{key}" is {"missing" if value is None else "of the wrong type"}')
    return value


def is_time(value: Any) -> bool:
    return not isinstance(value, bool) and isinstance(value, _NUMBERS) and 1e-30 < value < 1e30


def time_of(value: Any, case: str) -> float:
    if not is_time(value):
        raise Malformed(f"{case} has the time {json.dumps(value)[:40]}")
    return float(value)


def checked_readings(readings: dict[str, Any], case: str) -> dict[str, Any]:
    """Return a case's readings, checked to hold no number that would overflow in arithmetic."""
    with suppress(OverflowError):
        if _magnitude(readings.values()) < _LARGEST:
            return readings
    raise Malformed(f"a reading of {case} is too large")


def _magnitude(values: Iterable[Any]) -> float:
    """The sum of the sizes of all the numbers among them, at any depth."""
    total = 0.0
    for value in filter(None, values):
        if (kind := type(value)) is float or kind is int:
            total += abs(value)
        elif kind is list or kind is dict:
            total += _magnitude(value if kind is list else value.values())
    return total


def checked_settings(stored: dict[str, Any], owner: str) -> dict[str, Any]:
    """Return every setting: the stored ones, checked, and the defaults of the others."""
    settings = DEFAULTS | stored
    for key, value in stored.items():
        if not isinstance(value, _PLAIN):
            raise Malformed(f"the settings of {owner} are not plain values")
        # A later release may have more choices for a setting that is a word.
        if key in AXES and value != DEFAULTS[key] and {type(value), type(DEFAULTS[key])} != {str}:
            try:
                settings[key] = AXES[key].read(value)
            except BadValue:
                raise Malformed(f"{owner} has the {key} {json.dumps(value)[:40]}") from None
    return settings


def checked_machine(machine: dict[str, Any]) -> dict[str, Any]:
    """Return a machine's facts, with those that are calculated with checked."""
    for key in ("cores", "usable_cores", "cpu_quota", "nodes", "memory_bytes", "gpu_memory_bytes"):
        value = machine.get(key)
        if value is not None and not (type(value) in (int, float) and 0 <= value < 1e30):
            raise Malformed(f'"{key}" is not a count')
    get(machine, "gpus", list, [])
    return machine
