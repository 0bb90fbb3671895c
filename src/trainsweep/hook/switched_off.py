"""Leaving out one line's call of a library's function, so that a profile can measure its cost."""

from __future__ import annotations

import contextlib
import sys
from functools import wraps
from pathlib import PurePath
from types import FunctionType
from typing import Any


class SwitchedOff:
    def __init__(self, file: str, line: int, library_file: str, function: str) -> None:
        """Each trial has the user's `file` in another folder, so its name must do."""
        self._place, self.calls = (PurePath(file).name, line), 0
        spaces = [
            vars(module) for module in list(sys.modules.values()) if hasattr(module, "__dict__")
        ]
        home = (space for space in spaces if space.get("__file__") == library_file)
        classes = [own for space in home for own in space.values() if isinstance(own, type)]
        for holder in (*list(sys.modules.values()), *classes):
            with contextlib.suppress(TypeError, AttributeError):
                if isinstance(found := vars(holder).get(function), FunctionType):
                    setattr(holder, function, self._left_out(found))

    def _left_out(self, function: Any) -> Any:
        @wraps(function)
        def call(*arguments: Any, **options: Any) -> Any:
            caller = sys._getframe(1)
            if (caller.f_code.co_filename.rpartition("/")[2], caller.f_lineno) != self._place:
                return function(*arguments, **options)
            self.calls += 1
            return None

        return call
