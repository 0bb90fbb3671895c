"""Saving a result: a journal beside its file during the run, then one atomic write."""

import glob
import re
import uuid
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import IO

from trainsweep.errors import InputError
from trainsweep.result.build import build_result
from trainsweep.result.files import (
    cannot_write,
    refuse_stream,
    require_writable,
    strict_json,
    target_of,
    write_text,
)
from trainsweep.result.header import Document, RunHeader, differences
from trainsweep.result.journal import SUFFIX, Journal
from trainsweep.textfile import read_text

_EARLIER = ".earlier"


def default_path(scenario: str, label: str) -> Path:
    words = re.sub(r"\W+", "-", f"{scenario} {label}".lower()).strip("-")[:60]
    return Path("results") / f"{words}-{datetime.now():%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}.json"


def lock(path: Path, busy: str) -> IO[bytes]:
    """Lock `path` until the returned file closes or this process ends. Raises `busy` if taken."""
    import fcntl  # not on Windows, where results are only read

    file = path.open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise InputError(busy) from None
    except OSError:  # some network file systems have no locks
        pass
    return file


def set_aside(path: Path) -> None:
    """Rename an old result, so it cannot pass for this run's. `drop_earlier` deletes it later."""
    refuse_stream(path)
    target = target_of(path)
    try:
        if target.exists():
            target.replace(_beside(target, _EARLIER))
    except OSError as error:
        raise cannot_write(path, error) from None


def drop_earlier(path: Path) -> None:
    _beside(path, _EARLIER).unlink(missing_ok=True)


def open_journal(path: Path, header: RunHeader) -> Journal:
    """Create and lock a run's journal. Fails before any trial if the result cannot be written."""
    refuse_stream(path)
    require_writable(path)
    busy = f"{path}: another run is writing it. Give this one its own --out."
    for other in _journals_of(path):
        lock(other, busy).close()
    journal = Journal.create(_beside(path, f".{header.run_id}{SUFFIX}"), header)
    journal.held = lock(journal.path, busy)
    set_aside(path)
    return journal


def resume_journal(path: Path | None, header: RunHeader) -> tuple[Journal, Path] | None:
    """Reopen the unfinished run for `path` or, without one, the scenario's latest in results/."""
    if path:
        refuse_stream(path)
    files = _journals_of(path) if path else Path("results").glob(f"*{SUFFIX}")
    for file in sorted(files, key=lambda file: -file.stat().st_mtime):
        text = read_text(file, limit_mb=200)
        if "\n" not in text:  # killed while it wrote its first line
            continue
        journal = Journal.parse(file, text)
        if path or journal.header.scenario["name"] == header.scenario["name"]:
            journal.held = lock(file, f"cannot resume {file}: that run is still going.")
            if changed := differences(journal.header, header).values():
                raise InputError(
                    f"cannot resume {file}: {' and '.join(changed)} changed. Repeat the first"
                    " command exactly, or start afresh without --resume."
                )
            with file.open("r+b") as torn:
                torn.truncate(len(text[: text.rindex("\n") + 1].encode()))
            return journal, file.with_suffix("").with_suffix("")
    if path and path.exists():
        raise InputError(f"{path} has no unfinished run to resume.")
    return None


def save_result(
    journal: Journal,
    path: Path,
    *,
    resumable: bool = False,
    more: Callable[[Document], Document] | None = None,
) -> Document | None:
    """Write and return the result, if any. A partial run keeps its journal if `resumable`.

    `more` gives further entries under its `trainsweep` key.
    """
    document = build_result(journal) if journal.trials or journal.finished else None
    try:
        if document:
            document["trainsweep"] |= more(document) if more else {}
            write_text(path, strict_json(document, indent=1) + "\n")
    except InputError as error:
        raise InputError(f"{error} The trials are in {journal.path}: use --resume.") from None
    finally:
        if journal.held:
            journal.held.close()
    if document and not document["trainsweep"]["partial"]:
        drop_earlier(path)
        for spent in _journals_of(path):
            spent.unlink(missing_ok=True)
    elif not (document and resumable):
        journal.path.unlink(missing_ok=True)
    return document


def _beside(path: Path, ending: str) -> Path:
    target = target_of(path)
    return target.with_name(target.name + ending)


def _journals_of(path: Path) -> list[Path]:
    path = target_of(path)
    return list(path.parent.glob(f"{glob.escape(path.name)}.{'[0-9a-f]' * 12}{SUFFIX}"))
