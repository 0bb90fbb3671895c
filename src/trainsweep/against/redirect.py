"""Making a workload's process run one copy of the repository, and keep off the working tree."""

import filecmp
import os
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from trainsweep.errors import InputError
from trainsweep.hook.redirect import RepoCopy, in_copy, redirect_imports
from trainsweep.plan.scratch import SCRATCH_VARIABLE
from trainsweep.plan.sources import loaded_files
from trainsweep.process.confinement import protect_only
from trainsweep.process.jobs import Job


def enter(job: Job) -> Job:
    """Point this process's imports and working folder at the copy. Returns the job to run there."""
    repo, workload = job.repo_copy, job.workload
    assert repo is not None
    assert workload is not None
    here = in_copy(repo, Path.cwd()) or Path.cwd()
    here.mkdir(parents=True, exist_ok=True)
    os.chdir(here)
    redirect_imports(repo.repository, repo.copy)
    protect_only(Path(repo.repository), Path(job.environment[SCRATCH_VARIABLE]))
    sys.addaudithook(partial(_guard, repo, job.data))
    file = in_copy(repo, Path(workload.file)) or workload.file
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
    own = in_copy(repo, Path(name))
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
        elif in_copy(repo, Path(file)):
            raise InputError(
                f"{Path(file).name} was loaded by its path in the working tree, so both sides would"
                " run the same code. Import it by name, or by a path relative to __file__."
            )
    return sorted(own)
