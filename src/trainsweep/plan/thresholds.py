"""The gate's thresholds: a scenario's `[gate]` table, and patterns that name cases."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from trainsweep.errors import InputError, choices_hint
from trainsweep.plan.axes import BadValue, checked

DEFAULT_THRESHOLDS = {"threshold": 0.05, "memory_threshold": 0.05, "cpu_threshold": 0.10}
COUNT_THRESHOLDS = {
    f"{name}_threshold": f"{name}_per_step" for name in ("operators", "flops", "waits")
}
"""The thresholds that have no default, each with the reading that it is for."""
_KEYS = (*DEFAULT_THRESHOLDS, *COUNT_THRESHOLDS)


def percentage(value: Any) -> float:
    """Parse "5%" as 0.05. Below 1 the % sign is required: a bare 0.05 could mean 5% or 0.05%."""
    found = re.fullmatch(r"\s*(\d+(?:[.,]\d+)?)\s*(%?)\s*", str(value))
    number = float(found[1].replace(",", ".")) if found else 0
    if not found or number <= 0 or (number < 1 and not found[2]):
        raise BadValue('but it must be a percentage above 0, such as "5%" or "0.5%".')
    return number / 100


def _share(key: str, value: Any) -> float:
    """A count has no noise, so its threshold may be 0."""
    is_zero = key in COUNT_THRESHOLDS and re.fullmatch(r"\s*0\s*%?\s*", str(value))
    return 0.0 if is_zero else percentage(value)


def read_gate(table: Any, where: str) -> dict[str, Any]:
    """Check a `[gate]` table and return it unchanged: results store it, to be parsed again."""
    if not isinstance(table, dict) or not isinstance(table.get("cases", {}), dict):
        raise InputError(f'{where} must be a table, with any [gate.cases."PATTERN"] tables in it.')
    _check({key: value for key, value in table.items() if key != "cases"}, where)
    for pattern, own in table.get("cases", {}).items():
        _check(own, f'{where}.cases."{pattern}"')
    return table


def _check(table: Any, where: str) -> None:
    if not isinstance(table, dict):
        raise InputError(f'{where} must be a table, such as {{ threshold = "10%" }}.')
    for key, value in table.items():
        if key not in _KEYS:
            hint = choices_hint(key, [*_KEYS, "cases"])
            raise InputError(f"{where}.{key} is not a threshold. {hint}")
        checked(partial(_share, key), value, f"{where}.{key}")


def thresholds_for(case: str, table: Mapping[str, Any], speed: float | None) -> dict[str, float]:
    """Return a case's thresholds. Later wins: defaults, `[gate]`, `--threshold`, `[gate.cases]`."""

    def shares(layer: Mapping[str, Any]) -> dict[str, float]:
        return {key: _share(key, layer[key]) for key in _KEYS if key in layer}

    found = DEFAULT_THRESHOLDS | shares(table) | ({} if speed is None else {"threshold": speed})
    for pattern, own in table.get("cases", {}).items():
        if matches(pattern, case):
            found |= shares(own)
    return found


def matches(pattern: str, case: str) -> bool:
    """Whether the whole case id matches. Only `*` is a wildcard, since ids contain brackets."""
    return fnmatchcase(case, pattern.replace("[", "[[]").replace("?", "[?]"))
