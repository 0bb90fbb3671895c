"""The journal: a header, then one line for each trial, on disk as soon as it ends."""

import json
import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import IO

from trainsweep.errors import InputError
from trainsweep.result.files import cannot_write, strict_json
from trainsweep.result.header import Document, PlannedCase, RunHeader
from trainsweep.result.readings import Readings

SUFFIX = ".journal"


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One measurement of one case, or the reason that there is none."""

    case: str
    number: int
    status: str
    reason: str | None = None
    seconds_per_sample: float | None = None
    readings: Readings = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    wall_seconds: float = 0.0
    """The time that it took from the run's budget."""


@dataclass
class Journal:
    path: Path
    header: RunHeader
    trials: list[Trial] = field(default_factory=list)
    held: IO[bytes] | None = None
    """The lock that tells other runs that this one is alive."""
    finished: bool = False
    """Whether the run chose to end, although some cases have fewer trials than `repeats`."""

    @classmethod
    def create(cls, path: Path, header: RunHeader) -> "Journal":
        journal = cls(path, header)
        journal._write(header.to_document(), "x")
        return journal

    @classmethod
    def parse(cls, path: Path, text: str) -> "Journal":
        """Read a journal. A last line that a crash cut short is dropped."""
        try:
            first, *entries = (json.loads(line) for line in text.split("\n")[:-1])
            journal = cls(path, RunHeader.from_document(first))
            for entry in entries:
                if "planned" in entry:
                    journal._plan(PlannedCase(**entry["planned"]))
                else:
                    journal.trials.append(Trial(**entry))
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise InputError(f"{path}: it is not a trainsweep journal, or it is damaged.") from None
        return journal

    def append(self, trial: Trial) -> None:
        """Record a trial. "invalid" (a faulty workload) is stored as "failed": results lack it."""
        self.trials.append(replace(trial, status="failed") if trial.status == "invalid" else trial)
        self._write(asdict(self.trials[-1]), "a")

    def plan(self, case: PlannedCase) -> None:
        """Add a case to the run. If the run already has it, its earlier trials are dropped."""
        self._plan(case)
        self._write({"planned": asdict(case)}, "a")

    def _plan(self, case: PlannedCase) -> None:
        cases = {known.name: known for known in (*self.header.cases, case)}
        self.header = replace(self.header, cases=list(cases.values()))
        self.trials = [trial for trial in self.trials if trial.case != case.name]

    def _write(self, entry: Document, mode: str) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open(mode, encoding="utf-8") as file:
                file.write(strict_json(entry) + "\n")
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise cannot_write(self.path, error) from None
