"""What a check has been asked for, and what it has found so far."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

ROOT = Path(__file__).resolve().parents[2]
SECONDS = 580

Status = Literal["passed", "incomplete", "failed", "interrupted", "not run"]


class Failed(Exception):
    """The part failed, for the reason in the message."""


@dataclass(frozen=True)
class Outcome:
    status: Status
    detail: str = ""
    seconds: float | None = None


@dataclass(frozen=True)
class Finding:
    """A target's value. `met` is None where the value does not decide it, and `why` says why."""

    value: str = ""
    met: bool | None = None
    why: str = ""


@dataclass(kw_only=True)
class State:
    folder: Path
    data: Path | None = None
    from_test: int = 1
    gpu: str | None = None
    """The name of the real GPU, once PyTorch has reported one."""
    rehearsal: bool = field(default_factory=lambda: "SIMCARD_STATE" in os.environ)
    part: str = ""
    deadline: float = 0.0
    """Of the running part, by `time.monotonic`."""
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    findings: dict[str, Finding] = field(default_factory=dict)


@dataclass(frozen=True)
class Part:
    name: str
    seconds: int
    """Kept for it while earlier parts run."""
    most_seconds: float
    """Its limit, however much time there is."""
    run: Callable[[State], Outcome | None]
