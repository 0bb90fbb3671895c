"""The syntax of a scenario: its TOML, its tables of settings, and `--set`."""

import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trainsweep.errors import InputError, choices_hint
from trainsweep.plan.axes import ARG_PREFIX, NUMBERS, Reader, argument, checked
from trainsweep.plan.settings import AXES
from trainsweep.textfile import read_text

Grid = dict[str, list[Any]]
_MOST_DOTS = 32
_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_LONG_KEY = re.compile(rf"(?:\.[ \t]*+{_KEY_PART}[ \t]*+){{{_MOST_DOTS}}}")
_LONG_NUMBER = "it has an integer beyond 64 bits, which is the most that TOML allows"


def read_toml(path: Path) -> dict[str, Any]:
    try:
        document = _parse(read_text(path, limit_mb=1), str(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: not valid TOML: {error}.") from None
    except RecursionError:
        raise InputError(f"{path}: it is nested too deeply to parse.") from None
    if not document:
        raise InputError(f"{path}: it is empty.")
    return document


def _parse(text: str, where: str) -> dict[str, Any]:
    """Parse TOML, and refuse what would take minutes to parse or could not be used."""
    if found := _LONG_KEY.search(text):  # tomllib's time and memory grow with the square
        line = text.count("\n", 0, found.start()) + 1
        raise InputError(f"{where}: line {line} has a key of over {_MOST_DOTS} parts.")
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        raise
    except ValueError:  # Python converts no more than 4,300 digits
        raise InputError(f"{where}: {_LONG_NUMBER}.") from None
    _check_values(document, where)
    return document


def _check_values(value: Any, where: str, depth: int = 0) -> None:
    if depth > _MOST_DOTS:
        raise InputError(f"{where}: it is nested too deeply to parse.")
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check_values(item, where, depth + 1)
    elif isinstance(value, int) and value.bit_length() > 64:
        raise InputError(f"{where}: {_LONG_NUMBER}.")
    elif isinstance(value, str) and "\0" in value:
        raise InputError(f"{where}: a string in it holds a null character.")


def flatten(table: Any, where: str) -> dict[str, Any]:
    """Return a table of settings with TOML's nested `args` flattened to `args.NAME` keys."""
    if not isinstance(table, dict):
        raise InputError(f"{where} must be a table of settings.")
    flat: dict[str, Any] = {}
    for key, value in table.items():
        nested = key == "args" and isinstance(value, dict)
        flat |= {ARG_PREFIX + name: own for name, own in value.items()} if nested else {key: value}
    return flat


def reader_for(key: str, where: str) -> Reader:
    if key.startswith(ARG_PREFIX) and key.removeprefix(ARG_PREFIX).isidentifier():
        return argument
    if key in NUMBERS or key in ("data", "whole_epochs"):
        raise InputError(f"{where} is not a setting. It goes at the top of a scenario file.")
    if key not in AXES:
        raise InputError(f"{where} is not a setting. {choices_hint(key, [*AXES, 'args.NAME'])}")
    return AXES[key].read


def read_baseline(document: dict[str, Any], file: str) -> dict[str, Any]:
    baseline = {}
    for key, value in flatten(document.get("baseline", {}), f"{file}: baseline").items():
        where = f"{file}: baseline.{key}"
        read = reader_for(key, where)
        if isinstance(value, list):
            raise InputError(f"{where} is a list, but a baseline is one case. Move it to a grid.")
        baseline[key] = checked(read, value, where)
    return baseline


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
        value = _parse(f"value = {text}", "--set")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        return {"True": True, "False": False}.get(text, text)
    return value if isinstance(value, int | float | str | list) else text
