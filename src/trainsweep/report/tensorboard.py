"""Live curves for `tensorboard --logdir`. The package is an optional extra."""

import time
from collections.abc import Mapping
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path

from trainsweep.result.files import cannot_write

MISSING = "TensorBoard is not installed (pip install tensorboard), so no curves are written."


def is_installed() -> bool:
    return find_spec("tensorboard") is not None


def fresh_folder(folder: Path) -> Path:
    """`folder` if it is empty, or else a new one inside: a second run would double every point."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            folder /= f"{datetime.now():%Y%m%d-%H%M%S-%f}"
            folder.mkdir()
    except OSError as error:
        raise cannot_write(folder, error) from None
    return folder


class Curves:
    """Writes through TensorBoard's own package, which needs no torch."""

    def __init__(self, folder: Path) -> None:
        self._writer = None
        if is_installed():
            from tensorboard.summary.writer.event_file_writer import EventFileWriter

            self._writer = EventFileWriter(str(folder))

    @property
    def written(self) -> bool:
        return self._writer is not None

    def add(self, step: int, values: Mapping[str, float | None]) -> None:
        if self._writer is not None:
            from tensorboard.compat.proto.event_pb2 import Event

            event = Event(step=step, wall_time=time.time())
            for name, value in values.items():
                if value is not None:
                    event.summary.value.add(tag=name, simple_value=value)
            self._writer.add_event(event)
            self._writer.flush()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
