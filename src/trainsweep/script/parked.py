"""A start whose first run leaves a copy of the script, from which the later runs are forked.

They take turns in one sandbox, whose files are put back between them. `hook/parking.py` is the
other end.
"""

import contextlib
import os
import select
import shutil
import signal
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import psutil

from trainsweep.hook.link import ORDERS, HookConfig
from trainsweep.process.jobs import Job
from trainsweep.process.tasks import Launch
from trainsweep.script.endings import Stopped
from trainsweep.script.snapshot import FolderSnapshot
from trainsweep.script.start import Start
from trainsweep.sensors.containers import available_memory

_MOST_MEMORY_SHARE = 0.25  # of what is free, since fresh trials run beside the copy


class ParkedStart(Start):
    kept: ClassVar["ParkedStart | None"] = None
    """The one of this process, which is a keeper."""

    def __init__(self, job: Job, launch: Launch) -> None:
        super().__init__(job, launch)
        ParkedStart.kept = self
        # The usual way of asking whether CUDA is available starts it.
        self.variables["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
        os.mkfifo(self.link.folder / ORDERS)
        self._orders = os.open(self.link.folder / ORDERS, os.O_RDWR)
        self._copy: psutil.Process | None = None
        self._offer: dict[str, Any] | None = None
        self._snapshots: list[FolderSnapshot] = []
        self._owner, self._seconds, self._began = 0, 0.0, 0.0
        self._status: int | None = None

    def seconds_saved_for(self, trainer: int | None) -> float | None:
        """What a fork spares a run, if there is a copy of this process."""
        if self._copy is None or self._owner != trainer:
            return None
        memory = self._copy.memory_info()
        is_small = memory.rss - memory.shared < _MOST_MEMORY_SHARE * available_memory()
        return self._seconds if is_small else None

    def begin(self, config: HookConfig) -> None:
        if not self._began:
            self._began = time.monotonic()
            super().begin(replace(config, options={**config.options, "parks": True}))
            return
        try:
            if self._copy is None:
                raise ProcessLookupError
            for snapshot in self._snapshots:
                snapshot.restore()
        except OSError as error:
            raise Stopped("failed", f"It could not be forked: {error}") from None
        self.output.write_bytes(b"")
        self.configure(config)
        self._status, self.saved_seconds = None, self._seconds
        os.write(self._orders, b"\n")

    def note(self, event: dict[str, Any]) -> None:
        if event["event"] == "exited":
            self._status = event["code"]
        elif event["event"] == "parked" and event["copy"] > 0:
            self._offer = event
        elif event["event"] == "may_keep" and self._offer:
            offer, self._offer = self._offer, None
            spare = offer["copy"]
            with contextlib.suppress(OSError, psutil.Error):
                if event["is_safe"] and self._is_alone(offer["owner"], spare):
                    spare = self._keep(offer)
            with contextlib.suppress(OSError):
                if spare:
                    os.kill(spare, signal.SIGKILL)
                    os.waitpid(spare, 0)

    def _is_alone(self, owner: int, copy: int) -> bool:
        """A fork would lack any other process, apart from the shells that wait for this one."""
        known = {owner, copy, self._copy and self._copy.pid}
        known |= {parent.pid for parent in psutil.Process(owner).parents()}
        return all(child.pid in known for child in psutil.Process().children(recursive=True))

    def _keep(self, offer: dict[str, Any]) -> int | None:
        """Take the copy with its files. Returns the one that it replaces."""
        copy, folder = psutil.Process(offer["copy"]), self.sandbox.home / "saved"
        layers = self.sandbox.layers(Path(f"/proc/{copy.pid}/root"))
        self._snapshots = [
            FolderSnapshot(layer, folder / str(copy.pid) / str(number))
            for number, layer in enumerate(layers)
        ]
        earlier, self._copy = self._copy and self._copy.pid, copy
        self._owner, self._seconds = offer["owner"], offer["seconds"] - self._began
        shutil.rmtree(folder / str(earlier), ignore_errors=True)
        return earlier or None

    def extra_bytes(self) -> int:
        with contextlib.suppress(psutil.Error):
            return self._copy.memory_full_info().uss if self._copy else 0
        return 0

    def status(self) -> int | None:
        if self.saved_seconds is None:
            return super().status()
        is_lost = self._copy is None or self._copy.status() == psutil.STATUS_ZOMBIE
        return -signal.SIGKILL if is_lost else self._status

    def waits_for_input(self) -> bool:
        return self.saved_seconds is None and super().waits_for_input()

    def end(self) -> None:
        """Once the copy has told of its trial's end, nothing more can come from that run."""
        self.end_processes(but=(self._copy and self._copy.pid) or None)
        while self.saved_seconds is not None and self._is_forking():
            select.select([self.link], [], [], 0.05)
            for event in self.link.receive():
                self.note(event)
            self.end_processes(but=(self._copy and self._copy.pid) or None)
        self.link.receive()
        self.sandbox.keep_downloads()

    def _is_forking(self) -> bool:
        if self._copy is not None and not self._copy.is_running():
            self._copy = None
        return self.status() is None
