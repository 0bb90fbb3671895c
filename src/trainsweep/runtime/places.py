"""Telling the user's own lines from those of libraries."""

from __future__ import annotations

import ast
import functools
import linecache
import sys
import sysconfig
from pathlib import Path
from types import FrameType

Place = tuple[str, int]
"""A file and a line."""


def library_folders() -> tuple[str, ...]:
    """Of this process. Installed packages are also known by their folder's name."""
    return _folders(getattr(sys.modules.get("torch"), "__file__", None) or __file__)


@functools.cache
def _folders(torch: str) -> tuple[str, ...]:
    ours = Path(__file__).resolve().parents[1]
    return tuple(f"{own}/" for own in (sysconfig.get_path("stdlib"), ours, Path(torch).parent))


def is_installed_workload(file: str) -> bool:
    """The built-in workloads stand for a user's, though a wheel puts them among the libraries."""
    return "/trainsweep/_suite/" in file


def is_users(file: str, libraries: tuple[str, ...] | None = None) -> bool:
    if is_installed_workload(file):
        return True
    generated = file.startswith("<") or "/torchinductor_" in file or "/compiled-" in file
    return not (
        generated or "-packages/" in file or file.startswith(libraries or library_folders())
    )


def users_frames() -> list[FrameType]:
    """The user's frames on this thread's stack, innermost first."""
    found = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if is_users(frame.f_code.co_filename):
            found.append(frame)
        frame = frame.f_back
    return found


def statements_around(file: str, line: int) -> list[ast.stmt]:
    """Those that hold this line, innermost first. Raises `SyntaxError`."""
    nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
    statements = (node for node in nodes if isinstance(node, ast.stmt))
    return [own for own in statements if own.lineno <= line <= (own.end_lineno or 0)][::-1]


def users_line(builder_of: object = None) -> Place | None:
    """The user's innermost line, apart from the `__init__` methods of `builder_of`."""
    for frame in users_frames():
        code = frame.f_code
        builds = builder_of is not None and code.co_name == "__init__" and code.co_argcount
        if not (builds and frame.f_locals.get(code.co_varnames[0]) is builder_of):
            return str(Path(code.co_filename).absolute()), frame.f_lineno
    return None


def users_name(value: object, beside: object = None) -> str | None:
    """What the user's innermost function calls it, of those that also hold `beside`."""
    for frame in users_frames():
        held = [*frame.f_locals.items(), *frame.f_globals.items()]
        names: dict[int, str] = {id(own): name for name, own in reversed(held)}
        if id(value) in names and (beside is None or id(beside) in names):
            return names[id(value)]
    return None
