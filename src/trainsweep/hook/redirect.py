"""Making a Python import the user's code from one copy of their repository."""

from __future__ import annotations

import importlib.util
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

_HARNESS = Path(__file__).resolve().parents[1]
_STANDARD = [sysconfig.get_path("stdlib"), f"{sysconfig.get_path('stdlib')}/lib-dynload"]


@dataclass(frozen=True)
class RepoCopy:
    """A copy of the user's repository, which a job must run in place of the original."""

    repository: str
    copy: str


def redirect_imports(repository: str, copy: str) -> None:
    repo = RepoCopy(repository, copy)
    sys.dont_write_bytecode = True  # some files are links into the working tree
    # The copy comes before an installed release of the same package.
    entries = [str(in_copy(repo, Path(entry)) or entry) for entry in sys.path]
    first = [entry for entry in entries if Path(entry).is_relative_to(repo.copy)]
    packages = next((n for n, e in enumerate(entries) if e.endswith("-packages")), len(entries))
    sys.path[:] = [*entries[:packages], *first, f"{repo.copy}/src", repo.copy, *entries[packages:]]
    sys.path_importer_cache.clear()
    sys.meta_path.insert(0, _Redirect(repo))


def in_copy(repo: RepoCopy, path: Path) -> Path | None:
    """Where a path in the repository is in the copy. Installed packages stay where they are."""
    path = path.resolve()
    outside = (Path(p).resolve() for p in (sys.prefix, sys.base_prefix, tempfile.gettempdir()))
    installed = any(part.endswith("-packages") for part in path.parts) or any(
        path.is_relative_to(p) and not Path(repo.repository).is_relative_to(p) for p in outside
    )
    if installed or path.is_relative_to(_HARNESS) or not path.is_relative_to(repo.repository):
        return None
    return repo.copy / path.relative_to(repo.repository)


class _Redirect:
    """An import finder for the copy. Editable installs ignore `sys.path`, so that is not enough."""

    def __init__(self, repo: RepoCopy) -> None:
        self._repo = repo

    def _own_package(self, name: str) -> ModuleSpec | None:
        """Find a package of the repository itself, ahead of any installed release of it."""
        if name in sys.builtin_module_names or PathFinder.find_spec(name, _STANDARD):
            return None
        for folder in (Path(self._repo.copy, "src"), Path(self._repo.copy)):
            if (folder / name / "__init__.py").is_file():
                usual = PathFinder.find_spec(name)
                if usual and usual.origin and Path(usual.origin).is_relative_to(self._repo.copy):
                    return usual
                return PathFinder.find_spec(name, [str(folder)])
        return None

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if path is None and (own := self._own_package(name)):
            return own
        finders = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        if spec is None or not spec.has_location or spec.origin is None:
            return spec
        origin = Path(spec.origin)
        moved = None if origin.is_relative_to(self._repo.copy) else in_copy(self._repo, origin)
        if moved is None:
            return spec
        if not moved.exists():
            raise ModuleNotFoundError(f"No module named {name!r} on this side", name=name)
        return importlib.util.spec_from_file_location(name, moved)
