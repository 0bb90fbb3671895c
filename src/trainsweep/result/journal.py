"""The journal: a header, then one line for each trial, on disk as soon as it ends."""

import json
import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import IO, Any

from trainsweep.errors import InputError
from trainsweep.result.files import cannot_write, strict_json

SUFFIX = ".journal"


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One measurement of one case, or the reason that there is none."""

    case: str
    number: int
    status: str
    reason: str | None = None
    seconds_per_sample: float | None = None
    readings: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    wall_seconds: float = 0.0
    """What it took from the run's budget."""

    def as_recorded(self) -> "Trial":
        """Results have no status "invalid": a wrong workload that did not stop the run failed."""
        return replace(self, status="failed") if self.status == "invalid" else self


@dataclass
class Journal:
    path: Path
    header: dict[str, Any]
    trials: list[Trial] = field(default_factory=list)
    held: IO[bytes] | None = None
    """The lock that tells other runs that this one is alive."""
    finished: bool = False
    """Whether the run chose to end, although some cases have fewer trials than `repeats`."""

    @classmethod
    def create(cls, path: Path, header: dict[str, Any]) -> "Journal":
        journal = cls(path, header)
        journal._write(header, "x")
        return journal

    @classmethod
    def parse(cls, path: Path, text: str) -> "Journal":
        """A last line that was cut short is the trial in flight, and is dropped."""
        try:
            header, *trials = (json.loads(line) for line in text.split("\n")[:-1])
            return cls(path, header, [Trial(**trial) for trial in trials])
        except (ValueError, TypeError):
            raise InputError(f"{path}: it is not a trainsweep journal, or it is damaged.") from None

    def append(self, trial: Trial) -> None:
        self.trials.append(trial)
        self._write(asdict(trial), "a")

    def _write(self, entry: dict[str, Any], mode: str) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open(mode, encoding="utf-8") as file:
                file.write(strict_json(entry) + "\n")
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise cannot_write(self.path, error) from None
