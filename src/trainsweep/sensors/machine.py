"""The host: its CPU, the cores that this process may really use, and the commit under test."""

import math
import os
import platform
import re
import subprocess
from pathlib import Path
from typing import Any

import psutil

from trainsweep.sensors.containers import cpu_quota, read


def describe_host() -> dict[str, Any]:
    return {
        "cpu": cpu_name(),
        "cpu_bf16": bool(re.search(r"bf16\b", read(Path("/proc/cpuinfo")))),
        "cores": os.cpu_count(),
        "usable_cores": usable_cores(),
        "cpu_quota": cpu_quota(),
        "memory_bytes": psutil.virtual_memory().total,
        "system": platform.system(),
        "architecture": platform.machine(),
        "python": platform.python_version(),
    }


def cpu_name() -> str:
    found = re.search(r"^model name\s*:\s*(.+)$", read(Path("/proc/cpuinfo")), re.MULTILINE)
    return " ".join(found[1].split()) if found else platform.processor() or platform.machine()


def usable_cores() -> int:
    return min(len(os.sched_getaffinity(0)), math.ceil(cpu_quota() or 2**20))


def out_of_memory_kills() -> int:
    """How many processes the kernel has killed for lack of memory since it started."""
    found = re.search(r"^oom_kill (\d+)", read(Path("/proc/vmstat")), re.MULTILINE)
    return int(found[1]) if found else 0


def describe_commit(folder: Path) -> dict[str, Any]:
    """Describe the commit checked out at `folder`. Project and branch are left out as private."""
    commit, _, time = (git(folder, "log", "-1", "--format=%H %cI") or "").strip().partition(" ")
    changes = git(folder, "status", "--porcelain", "--untracked-files=no") if commit else None
    dirty = None if changes is None else bool(changes)
    return {"id": commit or None, "time": time or None, "dirty": dirty}


def git(folder: Path, *arguments: str, environment: dict[str, str] | None = None) -> str | None:
    """Run git and return its output, or None if it fails or is not installed."""
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", *arguments],
            cwd=folder,
            env=os.environ | (environment or {}),
            capture_output=True,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return os.fsdecode(done.stdout)
