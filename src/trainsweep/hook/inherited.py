"""What a forked copy of this process would share with it, or lack."""

from __future__ import annotations

import ctypes
import os
import re
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import torch

from trainsweep.runtime.driver import cuda_has_started

_MOST_SHARED_BYTES = 2**20  # enough for semaphores and counters
_PAUSE_HARD = 2


@dataclass(frozen=True)
class Inherited:
    files: list[tuple[int, str, int, int]]
    """Each open file's descriptor, path, flags and position."""
    shared: list[tuple[int, bytes]]
    """The address and the contents of each piece of memory that a fork does not copy."""
    may_have_openmp: bool
    """Whether an OpenMP is too old to end its threads, which a fork would then wait for."""

    def make_own(self) -> None:
        """In a fork: have the files and the shared memory as they were, whatever others did."""
        for descriptor, path, flags, position in self.files:
            own = os.open(path, flags & ~(os.O_CREAT | os.O_EXCL | os.O_TRUNC))
            os.lseek(own, position, os.SEEK_SET)
            os.dup2(own, descriptor, inheritable=os.get_inheritable(descriptor))
            os.close(own)
        for address, contents in self.shared:
            ctypes.memmove(address, contents, len(contents))


def ready_to_fork(own_folder: Path) -> Inherited | None:
    """None if a fork could not go on as this process does. Pipes in the folder are the hook's."""
    if cuda_has_started() or torch._C._len_torch_function_stack() or not _is_only_thread():
        return None
    maps = Path("/proc/self/maps").read_text(errors="surrogateescape")
    if (files := _open_files(own_folder, maps)) is None:
        return None
    spans = [
        (int(start, 16), int(end, 16) - int(start, 16))
        for start, end in re.findall(r"(?m)^(\w+)-(\w+) rw.s (?!.* /dev/nvidia)", maps)
    ]
    if sum(size for _, size in spans) > _MOST_SHARED_BYTES:
        return None
    pauses = [
        getattr(ctypes.CDLL(library), "omp_pause_resource_all", None)
        for library in set(re.findall(r"(?m)/.*/libgomp[^/ \n]*$", maps))
    ]
    unpaused = [pause is None or pause(_PAUSE_HARD) for pause in pauses]
    shared = [(start, ctypes.string_at(start, size)) for start, size in spans]
    return Inherited(files, shared, any(unpaused))


def _is_only_thread() -> bool:
    """tqdm's monitor does not count: it can be ended, and the next bar starts another."""
    others = [t for t in threading.enumerate() if t.is_alive() and t.ident != threading.get_ident()]
    if all(type(thread).__name__ == "TMonitor" for thread in others):
        for monitor in others:
            vars(monitor)["was_killed"].set()
            monitor.join(0.5)
    return len(sys._current_frames()) == 1


def _open_files(own_folder: Path, maps: str) -> list[tuple[int, str, int, int]] | None:
    """None if one is a socket, a pipe, a lock or a nameless file, which cannot be opened anew."""
    found = []
    for entry in list(Path("/proc/self/fd").iterdir()):
        try:
            path, info = entry.readlink(), Path("/proc/self/fdinfo", entry.name).read_text()
        except FileNotFoundError:  # the listing's own
            continue
        if entry.is_char_device() or path.parent == own_folder or "[eventfd]" in path.name:
            continue
        if path.name.endswith(" (deleted)") and str(path) in maps:  # multiprocessing's own memory
            continue
        if not path.is_absolute() or not path.is_file() or "\nlock:" in info:
            return None
        position, flags = info.split()[1:4:2]
        found.append((int(entry.name), str(path), int(flags, 8), int(position)))
    return found
