"""Hashes of the user's source files. Each trial imports them again, so edits must be caught."""

import ast
import contextlib
import hashlib
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType


def loaded_files() -> set[str]:
    """Return the files of the modules that this process has imported."""
    modules = (module for module in list(sys.modules.values()) if isinstance(module, ModuleType))
    names = (vars(module).get("__file__") for module in modules)
    return {name for name in names if isinstance(name, str) and Path(name).is_absolute()}


def with_imports(
    files: Iterable[str], roots: Sequence[str], wanted: Callable[[str], bool]
) -> set[str]:
    """Return `files` and all that they import, even inside functions that have not run yet."""
    found, pending = set(), list(files)
    while pending:
        if (file := pending.pop()) not in found:
            found.add(file)
            named = (str(path) for path in _named_files(Path(file), roots))
            pending += [name for name in named if wanted(name) and os.path.isfile(name)]  # noqa: PTH113
    return found


def _named_files(file: Path, roots: Sequence[str]) -> Iterator[Path]:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):  # an extension module, for one
        return
    for node in ast.walk(tree):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        package, level = getattr(node, "module", None), getattr(node, "level", 0)
        for root in file.parents[level - 1 : level] if level else map(Path, roots):
            for alias in node.names:
                path = root
                for part in ".".join(filter(None, (package, alias.name))).split("."):
                    path /= part
                    yield from (path.with_suffix(".py"), path / "__init__.py")


def hash_files(names: Iterable[str]) -> dict[str, str]:
    """Return each file's SHA-256. Files that cannot be read are left out."""
    hashes = {}
    for name in names:
        with contextlib.suppress(OSError):
            hashes[name] = hashlib.sha256(Path(name).read_bytes()).hexdigest()
    return hashes


def hash_text(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()


def fingerprint(hashes: Mapping[str, str]) -> str:
    """Combine the files' hashes into one that does not depend on their paths."""
    return hashlib.sha256(b"".join(sorted(map(bytes.fromhex, hashes.values())))).hexdigest()[:16]


def edited_files(hashes: Mapping[str, str]) -> list[str]:
    """Name the changed files. Deleted ones are ignored: libraries generate temporary modules."""
    return [Path(name).name for name, now in hash_files(hashes).items() if now != hashes[name]]
