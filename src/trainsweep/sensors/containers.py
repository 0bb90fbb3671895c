"""A container's limits on CPU and memory, from the control groups that this process is in."""

import re
from pathlib import Path

import psutil

_ROOT, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def cpu_quota(root: Path = _ROOT, membership: Path = _MEMBERSHIP) -> float | None:
    """The limit in cores, which neither the core count nor the affinity mask shows."""
    return min(cpu_quotas(root, membership).values(), default=None)


def cpu_quotas(root: Path = _ROOT, membership: Path = _MEMBERSHIP) -> dict[Path, float]:
    """The limit in cores of each group that has one."""
    quotas = {}
    for folder in _groups("cpu", root, membership):
        version_1 = [read(folder / f"cpu.cfs_{name}_us").strip() for name in ("quota", "period")]
        for fields in (read(folder / "cpu.max").split(), version_1):
            if len(fields) == 2 and all(field.isdecimal() for field in fields):
                quotas[folder] = int(fields[0]) / int(fields[1])
    return quotas


def cpu_usage(group: Path) -> tuple[float | None, int, int]:
    """A group's CPU seconds so far, its scheduling periods, and those in which it was throttled."""
    counts, version_1 = _counts(group / "cpu.stat"), read(group / "cpuacct.usage").strip()
    seconds = counts["usage_usec"] / 1e6 if "usage_usec" in counts else None
    seconds = int(version_1) / 1e9 if version_1.isdecimal() else seconds
    return seconds, counts.get("nr_periods", 0), counts.get("nr_throttled", 0)


def available_memory(root: Path = _ROOT, membership: Path = _MEMBERSHIP) -> int:
    """The bytes of main memory that this process could still take."""
    room = [int(psutil.virtual_memory().available)]
    for folder in _groups("memory", root, membership):
        counts = _counts(folder / "memory.stat")
        for limit_file, usage_file, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            limit, usage = read(folder / limit_file).strip(), read(folder / usage_file).strip()
            if limit.isdecimal() and usage.isdecimal():
                cached = sum(
                    counts.get(f"{prefix}{kind}_file", 0) for kind in ("active", "inactive")
                )
                room.append(max(int(limit) - int(usage) + cached, 0))
    return min(room)


def read(path: Path) -> str:
    """The text of a file of the kernel's, or nothing where this system lacks it."""
    try:
        return path.read_text()
    except OSError:
        return ""


def _groups(controller: str, root: Path, membership: Path) -> set[Path]:
    folders = {root, root / controller}
    for line in read(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            folders |= {root / controllers / part for part in (group, *group.parents)}
    return folders


def _counts(file: Path) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"^(\w+) (\d+)$", read(file), re.M)}
