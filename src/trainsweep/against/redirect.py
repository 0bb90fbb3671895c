"""Making a child process import the user's code from one copy of their repository."""

import filecmp
import importlib.util
import os
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

import trainsweep
from trainsweep.errors import InputError
from trainsweep.plan.sources import loaded_files
from trainsweep.process.jobs import Job, RepoCopy

_HARNESS = Path(trainsweep.__file__).resolve().parent


def enter(job: Job) -> Job:
    """Point this process's imports and working folder at the copy. Returns the job to run there."""
    repo, workload = job.repo_copy, job.workload
    assert repo is not None
    assert workload is not None
    sys.dont_write_bytecode = True  # some files are links into the working tree
    here = _in_copy(repo, Path.cwd()) or Path.cwd()
    here.mkdir(parents=True, exist_ok=True)
    os.chdir(here)
    # The copy comes before an installed release of the same package.
    entries = [str(_in_copy(repo, Path(entry)) or entry) for entry in sys.path]
    first = [entry for entry in entries if Path(entry).is_relative_to(repo.copy)]
    packages = next((n for n, e in enumerate(entries) if e.endswith("-packages")), len(entries))
    sys.path[:] = [*entries[:packages], *first, f"{repo.copy}/src", repo.copy, *entries[packages:]]
    sys.path_importer_cache.clear()
    sys.meta_path.insert(0, _Redirect(repo))
    sys.addaudithook(partial(_guard, repo, job.data))
    file = _in_copy(repo, Path(workload.file)) or workload.file
    return replace(job, workload=replace(workload, file=str(file)))


def _guard(repo: RepoCopy, data: str | None, event: str, arguments: tuple[Any, ...]) -> None:
    """Audit hook: refuse to write to the working tree, or to read a file that differs there."""
    if event != "open" or not isinstance(arguments[0], str):
        return
    if sys._getframe(1).f_globals is vars(filecmp):  # the comparison below opens files too
        return
    name, writes = arguments[0], arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if not writes and (not name.startswith(repo.repository) or (data and name.startswith(data))):
        return
    own = _in_copy(repo, Path(name))
    if own is not None and writes:
        raise InputError(f"it would write {name} in the working tree. Write to a temporary folder.")
    if own is not None and own.is_file() and not filecmp.cmp(name, own):
        raise InputError(
            f"{name} is opened by its path in the working tree, so both sides would read the same."
            " Use a relative path."
        )


def imported_from(repo: RepoCopy) -> list[str]:
    """The copy's files that are loaded. Raises if one came from the working tree instead."""
    own = []
    for file in sorted(loaded_files()):
        if Path(file).is_relative_to(repo.copy):
            own.append(str(Path(file).relative_to(repo.copy)))
        elif _in_copy(repo, Path(file)):
            raise InputError(
                f"{Path(file).name} was loaded by its path in the working tree, so both sides would"
                " run the same code. Import it by name, or by a path relative to __file__."
            )
    return sorted(own)


def _in_copy(repo: RepoCopy, path: Path) -> Path | None:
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
        if name in sys.stdlib_module_names:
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
        moved = None if origin.is_relative_to(self._repo.copy) else _in_copy(self._repo, origin)
        if moved is None:
            return spec
        if not moved.exists():
            raise ModuleNotFoundError(f"No module named {name!r} on this side", name=name)
        return importlib.util.spec_from_file_location(name, moved)
