"""A result's way to its file: a journal beside it while it is measured, then one rename."""

from pathlib import Path
from typing import Any

from trainsweep.errors import InputError
from trainsweep.result.build import build_result
from trainsweep.result.files import strict_json, write_text
from trainsweep.result.journal import SUFFIX, Journal


def open_journal(path: Path, header: dict[str, Any]) -> Journal:
    """Also shows, before any trial, that the result can be written."""
    if path.is_dir():
        raise InputError(f"{path}: it is a folder. Name a file, as in --out result.json.")
    return Journal.create(path.with_name(f"{path.name}.{header['run_id']}{SUFFIX}"), header)


def save_result(journal: Journal, path: Path) -> dict[str, Any] | None:
    """A run that never began leaves an earlier result alone, and gives None."""
    document = build_result(journal) if journal.trials else None
    if document:
        try:
            write_text(path, strict_json(document, indent=1) + "\n")
        except InputError as error:
            raise InputError(f"{error} The trials are in {journal.path}.") from None
    journal.path.unlink(missing_ok=True)
    return document
