"""Running a function on a module as soon as the program has imported it."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from typing import Any, Callable

Patch = Callable[[Any], None]


class _Finder:
    """Stays in place, since a library may look a module up only to ask whether it exists."""

    def __init__(self) -> None:
        self.patches: dict[str, list[Patch]] = {}
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.patches or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._finding.discard(name)
        if spec is None or not hasattr(spec.loader, "exec_module"):
            return spec
        execute = spec.loader.exec_module

        def execute_and_patch(module: Any) -> None:
            execute(module)
            for patch in self.patches.pop(module.__name__, ()):
                with contextlib.suppress(Exception):
                    patch(module)

        spec.loader.exec_module = execute_and_patch
        return spec


_finder = _Finder()


def when_imported(name: str, patch: Patch) -> None:
    if name in sys.modules:
        with contextlib.suppress(Exception):
            patch(sys.modules[name])
        return
    _finder.patches.setdefault(name, []).append(patch)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
