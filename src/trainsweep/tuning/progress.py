"""What a tuning has measured so far, on disk, so that `--resume` need not measure it again.

A resumed search makes its choices anew, and is answered from here as far as the first one came.
"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from trainsweep.errors import InputError
from trainsweep.result.files import strict_json, write_text
from trainsweep.result.header import RunHeader, differences
from trainsweep.result.journal import Trial
from trainsweep.textfile import read_text

PROGRESS_FILE = "progress.json"


class Progress:
    def __init__(self, path: Path, header: RunHeader, *, resumes: bool) -> None:
        self._path, self._header = path, header
        self._entries: dict[str, tuple[list[Trial], float]] = {}
        """For each piece of work: its trials, and the seconds that one more would take."""
        if resumes:
            self._read()
        self.resumes = bool(self._entries)

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def __getitem__(self, key: str) -> tuple[list[Trial], float]:
        return self._entries[key]

    @property
    def trials(self) -> list[Trial]:
        return [trial for trials, _ in self._entries.values() for trial in trials]

    def keep(self, key: str, trials: list[Trial], seconds: float = 0.0) -> None:
        self._entries[key] = trials, seconds
        self.save()

    def save(self) -> None:
        entries = {
            key: {"trials": list(map(asdict, own)), "seconds": seconds}
            for key, (own, seconds) in self._entries.items()
        }
        document = {"header": self._header.to_document(), "entries": entries}
        write_text(self._path, strict_json(document) + "\n")

    def _read(self) -> None:
        remedy = "Start afresh, without --resume."
        try:
            document = json.loads(read_text(self._path, limit_mb=200))
            ours = RunHeader.from_document(json.loads(strict_json(self._header.to_document())))
            changed = differences(RunHeader.from_document(document["header"]), ours).values()
            for key, entry in () if changed else document["entries"].items():
                trials = list(map(_trial, entry["trials"]))
                if len(trials) != key.count("\n") or not 0 <= entry["seconds"] < 1e9:
                    raise ValueError(key)
                self._entries[key] = trials, entry["seconds"]
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise InputError(f"cannot resume {self._path}: it is damaged. {remedy}") from None
        if changed:
            what = " and ".join(changed)
            raise InputError(f"cannot resume {self._path.parent}: {what} changed. {remedy}")


def key_for(work: str, *cases: str) -> str:
    """For work that has one trial of each of these cases."""
    return "\n".join([work, *(case.replace("\n", " ") for case in cases)])


def _trial(fields: dict[str, Any]) -> Trial:
    trial = Trial(**fields)
    has_rate = trial.status != "ok" or 1e-15 < (trial.seconds_per_sample or 0) < 1e9
    if not (has_rate and isinstance(trial.readings, dict) and isinstance(trial.notes, list)):
        raise ValueError(trial.case)
    return trial
