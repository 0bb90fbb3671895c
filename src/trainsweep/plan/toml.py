"""Reading TOML, without what would take minutes to parse or could not be used."""

import re
import tomllib
from pathlib import Path
from typing import Any

from trainsweep.errors import InputError
from trainsweep.plan.axes import ARG_PREFIX
from trainsweep.textfile import read_text

_MOST_DOTS = 32
_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_LONG_KEY = re.compile(rf"(?:\.[ \t]*+{_KEY_PART}[ \t]*+){{{_MOST_DOTS}}}")
_LONG_NUMBER = "it has an integer beyond 64 bits, which is the most that TOML allows"


def read_toml(path: Path) -> dict[str, Any]:
    try:
        document = parse_toml(read_text(path, limit_mb=1), str(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: not valid TOML: {error}.") from None
    except RecursionError:
        raise InputError(f"{path}: it is nested too deeply to parse.") from None
    if not document:
        raise InputError(f"{path}: it is empty.")
    return document


def parse_toml(text: str, where: str) -> dict[str, Any]:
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
