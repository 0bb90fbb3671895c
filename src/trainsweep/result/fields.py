"""Taking typed fields from JSON that may be anything."""

import json
from typing import Any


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
    return not isinstance(value, bool) and isinstance(value, int | float) and 1e-30 < value < 1e30


def time_of(value: Any, case: str) -> float:
    if not is_time(value):
        raise Malformed(f"{case} has the time {json.dumps(value)[:40]}")
    return float(value)
