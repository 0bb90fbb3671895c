"""Copies of the user's repository, as it was at a commit and as it is now. Git is only read."""

import filecmp
import itertools
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from trainsweep.errors import InputError
from trainsweep.sensors.machine import git

_CODE = (".py", ".pyc")
_LARGEST_COPY_BYTES = 10**7
_MOST_COPIED_FILES = 1000
_DEPENDENCY_FILES = (
    "requirements*.txt",
    "constraints*.txt",
    "requirements/*.txt",
    "pyproject.toml",
    "setup.py",
    "setup.cfg",
    "*.lock",
    "environment*.y*ml",
    "Pipfile",
)


@dataclass(frozen=True)
class Repository:
    root: Path

    @classmethod
    def around(cls, folder: Path) -> "Repository":
        found = git(folder, "rev-parse", "--show-toplevel")
        if found is None:
            raise InputError("--against needs git, and must be run inside a git repository.")
        return cls(Path(found.strip()).resolve())

    def commit_of(self, ref: str) -> str:
        if not ref.strip() or ":" in ref:
            raise InputError(f'--against is "{ref}". Name a branch, a tag or a commit.')
        found = git(self.root, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}")
        if found:
            return found.strip()
        shallow = (git(self.root, "rev-parse", "--is-shallow-repository") or "").strip() == "true"
        branch, depth = ref.removeprefix("origin/"), "--depth=1 " if shallow else ""
        if "~" in ref or "^" in ref:
            fetch = "git fetch --unshallow" if shallow else None
        elif len(ref) == 40 and all(c in "0123456789abcdef" for c in ref):
            fetch = f"git fetch {depth}origin {ref}"
        else:
            target = f"refs/remotes/{ref}" if branch != ref else ref
            fetch = f"git fetch {depth}origin {shlex.quote(f'{branch}:{target}')}"
        clone = "this shallow clone" if shallow else "this repository"
        raise InputError(f"{clone} has no commit {ref}." + (f" Fetch it: {fetch}" if fetch else ""))

    def export(self, commit: str, target: Path) -> None:
        """Write out a commit, through a temporary index: `git archive` can leave files out."""
        target.mkdir(parents=True)
        index = {"GIT_INDEX_FILE": f"{target}.trainsweep-index"}
        steps = (("read-tree", commit), ("checkout-index", "--all", f"--prefix={target}/"))
        if any(git(self.root, *step, environment=index) is None for step in steps):
            raise InputError(f"git could not write out commit {commit[:10]} to {target}.")
        for entry in self._names("ls-tree", "-r", "-z", commit):
            if entry.startswith("160000 "):  # a submodule
                description, _, name = entry.partition("\t")
                if (self.root / name / ".git").exists():
                    shutil.rmtree(target / name, ignore_errors=True)
                    Repository(self.root / name).export(description.split()[2], target / name)

    def copy_working_tree(self, target: Path) -> None:
        target.mkdir(parents=True, exist_ok=True)
        for name in self._names("ls-files", "-z", "--cached", "--others", "--exclude-standard"):
            source, copy = self.root / name, target / name
            copy.parent.mkdir(parents=True, exist_ok=True)
            small = source.is_file() and source.stat().st_size <= _LARGEST_COPY_BYTES
            if small or source.is_symlink():
                shutil.copy2(source, copy, follow_symlinks=False)
            elif source.is_file():
                copy.symlink_to(source)
            elif (source / ".git").exists():
                Repository(source).copy_working_tree(copy)

    def untracked(self) -> list[str]:
        """Files that git neither holds nor ignores, apart from code."""
        others = self._names("ls-files", "-z", "--others", "--exclude-standard")
        return [name for name in others if not name.endswith(_CODE)]

    def copy_untracked(self, target: Path) -> None:
        """Copy or link the data and build products that git does not track and `target` lacks."""
        ignored = self._names(
            "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"
        )
        for name in (*ignored, *self.untracked()):
            source, copy = self.root / name, target / name
            if "__pycache__" in copy.parts or name.endswith(".pyc") or os.path.lexists(copy):
                continue
            copy.parent.mkdir(parents=True, exist_ok=True)
            if _is_small(source):  # so that each side has its own logs and caches
                (shutil.copytree if source.is_dir() else shutil.copy2)(source, copy)
            else:
                copy.symlink_to(source)

    def old_name(self, commit: str, name: str) -> str | None:
        """What a file was called at that commit, if git sees it as renamed."""
        fields = self._names(
            "diff-index", "-z", "-M30%", "--diff-filter=R", "--name-status", commit
        )
        return dict(zip(fields[2::3], fields[1::3], strict=True)).get(name)

    def _names(self, *arguments: str) -> list[str]:
        return [name for name in (git(self.root, *arguments) or "").split("\0") if name]


def _is_small(path: Path) -> bool:
    inside = list(itertools.islice(path.rglob("*"), _MOST_COPIED_FILES + 1))  # none in a file
    plain = all(not p.is_symlink() and (p.is_file() or p.is_dir()) for p in (path, *inside))
    few = len(inside) <= _MOST_COPIED_FILES
    return plain and few and sum(p.stat().st_size for p in (path, *inside)) <= _LARGEST_COPY_BYTES


def run_setup(command: str, folder: Path, side: str) -> None:
    status = subprocess.call(
        command, shell=True, cwd=folder, stdin=subprocess.DEVNULL, stdout=sys.__stderr__
    )
    if status:
        raise InputError(f"--setup failed for {side}, with status {status}.")


def differing_dependencies(first: Path, second: Path) -> list[str]:
    return _differing(first, second, _DEPENDENCY_FILES)


def differing_code(first: Path, second: Path) -> list[str]:
    """The Python files that were edited, added or removed."""
    return _differing(first, second, ["**/*.py"])


def _differing(first: Path, second: Path, patterns: Sequence[str]) -> list[str]:
    names = {
        str(file.relative_to(root))
        for root in (first, second)
        for pattern in patterns
        for file in root.glob(pattern)
        if file.is_file()
    }
    _, different, one_sided = filecmp.cmpfiles(first, second, sorted(names), shallow=False)
    return sorted(different + one_sided)
