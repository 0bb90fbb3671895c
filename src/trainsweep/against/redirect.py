"""Making a child process import the user's code from one copy of their repository."""

import filecmp
import importlib.machinery
import importlib.util
import os
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import trainsweep
from trainsweep.errors import InputError
from trainsweep.plan.sources import loaded_files
from trainsweep.process.jobs import Job, RepoCopy

_HARNESS = Path(trainsweep.__file__).resolve().parent


def enter(job: Job) -> Job:
    """Returns the job, with its workload's file in the copy."""
    tree, workload = job.repo_copy, job.workload
    assert tree is not None
    assert workload is not None
    sys.dont_write_bytecode = True  # some files are links into the working tree
    here = _moved(tree, Path.cwd()) or Path.cwd()
    here.mkdir(parents=True, exist_ok=True)
    os.chdir(here)
    # The copy comes before an installed release of the same package.
    entries = [str(_moved(tree, Path(entry)) or entry) for entry in sys.path]
    first = [entry for entry in entries if Path(entry).is_relative_to(tree.copy)]
    packages = next((n for n, e in enumerate(entries) if e.endswith("-packages")), len(entries))
    sys.path[:] = [*entries[:packages], *first, f"{tree.copy}/src", tree.copy, *entries[packages:]]
    sys.path_importer_cache.clear()
    sys.meta_path.insert(0, _Redirect(tree))
    sys.addaudithook(partial(_guard, tree, job.data))
    file = _moved(tree, Path(workload.file)) or workload.file
    return replace(job, workload=replace(workload, file=str(file)))


def _guard(tree: RepoCopy, data: str | None, event: str, arguments: tuple[Any, ...]) -> None:
    """Sees each file that Python opens. No side may write the working tree, or read its changes."""
    if (
        event != "open"
        or not isinstance(arguments[0], str)
        or sys._getframe(1).f_globals is vars(filecmp)
    ):
        return
    name, writes = arguments[0], arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if not writes and (not name.startswith(tree.repository) or (data and name.startswith(data))):
        return
    own = _moved(tree, Path(name))
    if own is not None and writes:
        raise InputError(f"it would write {name} in the working tree. Write to a temporary folder.")
    if own is not None and own.is_file() and not filecmp.cmp(name, own):
        raise InputError(
            f"{name} is opened by its path in the working tree, so both sides would read the same."
            " Use a relative path."
        )


def imported_from(tree: RepoCopy) -> list[str]:
    """The copy's files that are loaded. Raises if one came from the working tree instead."""
    own = []
    for file in sorted(loaded_files()):
        if Path(file).is_relative_to(tree.copy):
            own.append(str(Path(file).relative_to(tree.copy)))
        elif _moved(tree, Path(file)):
            raise InputError(
                f"{Path(file).name} was loaded by its path in the working tree, so both sides would"
                " run the same code. Import it by name, or by a path relative to __file__."
            )
    return sorted(own)


def _moved(tree: RepoCopy, path: Path) -> Path | None:
    """Where a path in the repository is in the copy. Installed packages stay where they are."""
    path = path.resolve()
    installed = any(part.endswith("-packages") for part in path.parts) or any(
        path.is_relative_to(prefix) and not Path(tree.repository).is_relative_to(prefix)
        for prefix in (Path(sys.prefix).resolve(), Path(sys.base_prefix).resolve())
    )
    installed |= path.is_relative_to(Path(tempfile.gettempdir()).resolve()) and not Path(
        tree.repository
    ).is_relative_to(Path(tempfile.gettempdir()).resolve())
    if installed or path.is_relative_to(_HARNESS) or not path.is_relative_to(tree.repository):
        return None
    return tree.copy / path.relative_to(tree.repository)


class _Redirect:
    """An editable install finds its package in the working tree, whatever `sys.path` says."""

    def __init__(self, tree: RepoCopy) -> None:
        self._tree = tree

    def _own_package(self, name: str) -> importlib.machinery.ModuleSpec | None:
        """The repository's own package comes before any installed release of it."""
        if name in sys.stdlib_module_names:
            return None
        for folder in (Path(self._tree.copy, "src"), Path(self._tree.copy)):
            if (folder / name / "__init__.py").is_file():
                usual = importlib.machinery.PathFinder.find_spec(name)
                inside = (
                    usual and usual.origin and Path(usual.origin).is_relative_to(self._tree.copy)
                )
                return (
                    usual
                    if inside
                    else importlib.machinery.PathFinder.find_spec(name, [str(folder)])
                )
        return None

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if path is None and (own := self._own_package(name)):
            return own
        finders = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        spec = next(
            filter(None, (finder.find_spec(name, path, target) for finder in finders)), None
        )
        if spec is None or not spec.has_location or spec.origin is None:
            return spec
        origin = Path(spec.origin)
        moved = None if origin.is_relative_to(self._tree.copy) else _moved(self._tree, origin)
        if moved is None:
            return spec
        if not moved.exists():
            raise ModuleNotFoundError(f"No module named {name!r} on this side", name=name)
        return importlib.util.spec_from_file_location(name, moved)
