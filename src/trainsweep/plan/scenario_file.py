"""Grids of settings, from a scenario's tables and from `--set`."""

import tomllib
from collections.abc import Iterable
from typing import Any

from trainsweep.errors import InputError
from trainsweep.plan.axes import ARG_PREFIX, checked
from trainsweep.plan.settings import reader_for
from trainsweep.plan.toml import parse_toml

Grid = dict[str, list[Any]]


def read_grid(table: dict[str, Any], prefix: str) -> Grid:
    grid = {}
    for key, values in table.items():
        where = prefix + key
        read = reader_for(key, where)
        if not isinstance(values, list):
            grid[key] = [checked(read, values, where)]
        elif values:
            grid[key] = [checked(read, value, f"{where}[{i}]") for i, value in enumerate(values)]
        else:
            raise InputError(f"{where} is an empty list. Give it a value, or remove the key.")
    return grid


def read_overrides(options: Iterable[str], *, for_command: bool = False) -> Grid:
    """Parse `--set KEY=V1,V2` options into a grid. For a command, True and False stay text."""
    table: dict[str, Any] = {}
    for option in options:
        key, equals, text = (part.strip() for part in option.partition("="))
        if not equals or not text:
            raise InputError(f"--set {option}: write KEY=VALUE, as in --set num_workers=0,4.")
        if key in table:
            raise InputError(f"--set {key} is given twice. List its values once: {key}=V1,V2.")
        values = _literal(f"[{text}]")
        if not isinstance(values, list):
            kept = ("True", "False") if for_command and key.startswith(ARG_PREFIX) else ()
            words = (word.strip() for word in text.split(","))
            values = [word if word in kept else _literal(word) for word in words]
        table[key] = values[0] if len(values) == 1 else values
    return read_grid(table, "--set ")


def read_single_overrides(options: Iterable[str], *, for_command: bool = False) -> dict[str, Any]:
    """Parse `--set KEY=V` options, for a command that runs one case."""
    grid = read_overrides(options, for_command=for_command)
    for key, values in grid.items():
        if len(values) > 1:
            raise InputError(f"--set {key} has several values. Give one, or use `trainsweep run`.")
    return {key: values[0] for key, values in grid.items()}


def _literal(text: str) -> Any:
    """Parse a TOML value, or return the text as it is: words on a command line need no quotes."""
    try:
        value = parse_toml(f"value = {text}", "--set")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        return {"True": True, "False": False}.get(text, text)
    return value if isinstance(value, int | float | str | list) else text
