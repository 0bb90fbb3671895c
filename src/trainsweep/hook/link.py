"""What passes between trainsweep and the hook, through one folder: config in, events out."""

from __future__ import annotations

import contextlib
import json
import os
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

VARIABLE = "TRAINSWEEP_HOOK"
"""Names the folder."""
PHASE_WORDS = {
    "data": "waiting for data",
    "copy": "copying to the device",
    "forward": "forward",
    "backward": "backward",
    "update": "update",
    "validation": "validation",
    "checkpoint": "checkpoints",
    "other": "the rest",
}
PHASES = tuple(PHASE_WORDS)
STEPS_TO_KNOW = 2
"""After this many steps, the hook reports the training's settings."""
COUNTED_STEP = 3
MOST_SKIPS = 200
"""A training has diverged if its GradScaler skips this many updates in a row."""
MOVED_FILE = "moved.npy"
"""Where a check leaves how far the weights moved."""
TRACE_FILE = "trace.json"
ORDERS = "orders"
"""The pipe on which a parked copy of the script is told to fork a trial."""
_CONFIG, _EVENTS, _FINISH, _GO_ON = "config.json", "events", "finish", "go-on"


@dataclass(frozen=True)
class HookConfig:
    purpose: str
    """`watch`, `train`, `describe`, `time`, `check` or `profile`."""
    settings: dict[str, Any] = field(default_factory=dict)
    """Those to apply."""
    seed: int | None = None
    options: dict[str, Any] = field(default_factory=dict)
    """The purpose's own."""
    limits: dict[str, Any] | None = None
    """A trial's `Limits`. None in a real run."""
    mirror: str | None = None
    """A folder of links to the user's files, which are to be replaced and never written through."""
    cache: str | None = None
    """A folder that a run's trials share."""
    redirect: list[str] | None = None
    """A repository, and the copy of it that imports must come from."""


class Tick(NamedTuple):
    """The training's running totals at one moment."""

    kind: str
    """What has just happened: a `step`, one with a `pause`, or a pass's `last`; the loader is
    `spent`; a `validation` or an `epoch` begins; training is to `resume` after a validation; or
    the program's `end`."""
    seconds: float
    steps: int
    samples: int
    """What the training loaders delivered."""
    rows: int
    """Of the model's input."""
    tokens: int
    steps_unfed: int
    """Since the training loader last gave a batch, if it is spent."""
    graphs: int
    """That torch.compile has made or the program has captured, and steps that filled a cache."""
    phases: list[float]
    """Seconds, in the order of `PHASES`."""

    def by_phase(self) -> dict[str, float]:
        return dict(zip(PHASES, self.phases))


def rank() -> int:
    return int(os.environ.get("RANK") or 0)


class Link:
    """Either end of the folder. Events are JSON lines on a named pipe that all processes share."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._descriptor: int | None = None
        self._unread = b""

    @classmethod
    def create(cls, folder: Path, config: HookConfig | None = None) -> Link:
        folder.mkdir(parents=True, exist_ok=True)
        os.mkfifo(folder / _EVENTS)
        link = cls(folder)
        link.fileno()
        if config:
            link.configure(config)
        return link

    def configure(self, config: HookConfig) -> None:
        """Begin a run."""
        for name in (_FINISH, MOVED_FILE, TRACE_FILE):
            (self.folder / name).unlink(missing_ok=True)
        (self.folder / _CONFIG).write_text(json.dumps(asdict(config)))

    def environment(self, base: dict[str, str]) -> dict[str, str]:
        """The variables with which a Python starts the hook."""
        path = [str(Path(__file__).parent / "startup"), *filter(None, [base.get("PYTHONPATH")])]
        return {**base, "PYTHONPATH": os.pathsep.join(path), VARIABLE: str(self.folder)}

    def config(self) -> HookConfig:
        return HookConfig(**json.loads((self.folder / _CONFIG).read_text()))

    def fileno(self) -> int:
        # For reading too, so that no write ever blocks or fails for want of a reader.
        if self._descriptor is None:
            self._descriptor = os.open(self.folder / _EVENTS, os.O_RDWR | os.O_NONBLOCK)
        return self._descriptor

    def send(self, event: str, **fields: Any) -> None:
        """Send an event, or drop it if the pipe is full. Only 4 kB are sure to arrive whole."""
        line = json.dumps({"event": event, "pid": os.getpid(), **fields}, default=str)
        with contextlib.suppress(OSError):
            os.write(self.fileno(), f"\n{line}\n".encode())

    def send_large(self, event: str, **fields: Any) -> None:
        name = f"{event}-{os.getpid()}.json"
        with contextlib.suppress(OSError):
            draft = self.folder / f"{name}.draft"
            draft.write_text(json.dumps(fields, default=str))
            draft.replace(self.folder / name)
            self.send(event, fields_in=name)

    def receive(self) -> list[dict[str, Any]]:
        """The events that have arrived."""
        with contextlib.suppress(BlockingIOError):
            self._unread += os.read(self.fileno(), 2**20)
        *lines, self._unread = self._unread.split(b"\n")
        events = []
        for line in filter(None, lines):
            with contextlib.suppress(ValueError, OSError):
                event = json.loads(line)
                if name := event.pop("fields_in", None):
                    event.update(json.loads((self.folder / name).read_text()))
                events.append(event)
        return events

    def ask(self, event: str, seconds: float, **fields: Any) -> None:
        """Send an event, and wait at most this long to be told to go on or to finish."""
        (answer := self.folder / f"{_GO_ON}-{os.getpid()}").unlink(missing_ok=True)
        self.send(event, is_waiting=True, **fields)
        deadline = time.monotonic() + seconds
        while not (answer.exists() or self.is_asked_to_finish() or time.monotonic() > deadline):
            time.sleep(0.001)

    def let_go_on(self, pid: int) -> None:
        (self.folder / f"{_GO_ON}-{pid}").touch()

    def ask_to_finish(self) -> None:
        (self.folder / _FINISH).touch()

    def is_asked_to_finish(self) -> bool:
        return (self.folder / _FINISH).exists()

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)
