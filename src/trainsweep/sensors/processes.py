"""CPU time and memory of a process and all its descendants, loader workers included."""

import contextlib
import os
import resource
from pathlib import Path

import psutil

_HOST_NAMESPACE = 0xEFFFFFFC  # the kernel's fixed inode number for the first PID namespace


class ProcessTree:
    """Tracks a process and its descendants cheaply: each reading looks up only new pids."""

    def __init__(self, root: int) -> None:
        self._members: dict[int, psutil.Process] = {}
        self._seen = set(psutil.pids())
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(root)
            self._members = {p.pid: p for p in (process, *process.children(recursive=True))}
        self._seen |= set(self._members)

    @property
    def size(self) -> int:
        return len(self._members)

    def pids(self) -> set[int]:
        self._refresh()
        return set(self._members)

    def cpu_seconds(self) -> float:
        """Return the tree's total CPU time. A process that has ended counts through its parent."""
        self._refresh()
        total = 0.0
        for pid, process in list(self._members.items()):
            try:
                total += _own_seconds() if pid == os.getpid() else sum(process.cpu_times()[:4])
            except psutil.Error:
                del self._members[pid]
                return self.cpu_seconds()  # its time has just moved to its parent
        return total

    def memory_bytes(self, without: int | None = None) -> int | None:
        """Return the tree's memory, with shared pages counted once. It takes some milliseconds."""
        self._refresh()
        total = 0
        try:
            for number, process in enumerate(self._members.values()):
                if process.pid == without:
                    continue
                with contextlib.suppress(psutil.NoSuchProcess):
                    total += process.memory_full_info().pss
                    parent = None if number else process.parent()
                    if parent and parent.cmdline() == process.cmdline():
                        # The root was forked from it, so it holds a share of the root's pages.
                        held = parent.memory_full_info()
                        total += held.pss - held.uss
        except (psutil.Error, OSError):
            return None
        return total or None

    def kill(self) -> None:
        """End every member, those that left the process group too."""
        self._refresh()
        for process in self._members.values():
            with contextlib.suppress(psutil.Error):
                process.kill()

    def _refresh(self) -> None:
        alive = set(psutil.pids())
        for pid in sorted(alive - self._seen):
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                if process.ppid() in self._members:
                    self._members[pid] = process
        self._seen = alive


def in_host_namespace() -> bool:
    """Whether process ids here are the host's, which in a container they seldom are."""
    try:
        return Path("/proc/self/ns/pid").stat().st_ino == _HOST_NAMESPACE
    except OSError:
        return False


def label(pid: int) -> str:
    """A process's id and, where that can be read, its name."""
    try:
        return f"{psutil.Process(pid).name()} (pid {pid})"
    except psutil.Error:
        return f"pid {pid}"


def _own_seconds() -> float:
    """Return this process's CPU time from rusage: /proc's 10 ms ticks are too coarse when idle."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)
