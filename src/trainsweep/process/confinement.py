"""Keeping a process and its children from changing files, by the kernel's means.

An overlay diverts the writes in a folder. Landlock refuses those elsewhere.
"""

import contextlib
import ctypes
import os
import stat
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

NO_OVERLAY_VARIABLE = "TRAINSWEEP_NO_OVERLAY"
_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_BIND, _RECURSIVE, _PRIVATE = 0x1000, 0x4000, 0x40000
_WITH_TRUNCATION = 3  # the version of Landlock from which it covers that too
_START_CUDA = "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)"
_START_CUDA_SECONDS = 120


def usual_caches() -> list[Path]:
    """Where libraries keep downloads and compiled kernels."""
    variables = (
        *("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TRANSFORMERS_CACHE", "TORCH_HOME"),
        *("TORCH_EXTENSIONS_DIR", "CUDA_CACHE_PATH", "TIKTOKEN_CACHE_DIR", "NLTK_DATA"),
    )
    home = Path.home()
    named = [os.environ.get("XDG_CACHE_HOME") or home / ".cache", *map(os.environ.get, variables)]
    caches = [Path(place).expanduser() for place in named if place]
    for cache in caches:
        with contextlib.suppress(OSError):
            cache.mkdir(parents=True, exist_ok=True)
    caches += [home / name for name in (".nv", ".triton", "nltk_data")]
    return [cache.resolve() for cache in caches if cache.is_dir()]


def landlock_version() -> int:
    """0 where the kernel or the container lacks it."""
    try:
        import landlock

        return int(landlock.landlock_abi_version())
    except Exception:
        return 0


def unenforced() -> str | None:
    """A warning, where the kernel cannot stop every write."""
    version = landlock_version()
    if version >= _WITH_TRUNCATION:
        return None
    what = "from emptying a file" if version else "from writing"
    return (
        f"This system cannot keep a trial's C code or shell commands {what} outside the working"
        " folder: that needs Linux 6.2 or later with Landlock, and the landlock package. Python's"
        " own writes and torch.save are still stopped. Back up what the script writes to."
    )


def load_gpu_driver(scratch: Path) -> None:
    """Start CUDA in a throwaway process, once for the run that has this scratch folder.

    Its first start after a boot loads nvidia-uvm and makes the device files, through the setuid
    nvidia-modprobe. That program gets no rights under Landlock or in a user namespace.
    """
    if not (done := scratch / "gpu-driver-loaded").exists():
        command = [sys.executable, "-I", "-S", "-c", _START_CUDA]
        with contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run(command, capture_output=True, timeout=_START_CUDA_SECONDS, check=False)
        done.touch()


def allow_only(places: Iterable[Path]) -> None:
    """From now on, refuse writes but to these files and folders, and to devices."""
    if not (version := landlock_version()):
        return
    from landlock import FSAccess, Ruleset

    reading = FSAccess.EXECUTE | FSAccess.READ_FILE | FSAccess.READ_DIR | FSAccess.IOCTL_DEV
    writing = FSAccess.all() & ~reading
    of_files = FSAccess.WRITE_FILE | (FSAccess.TRUNCATE if version >= _WITH_TRUNCATION else 0)
    rules = Ruleset(writing)
    for place in places:
        with contextlib.suppress(OSError):
            rules.allow(place, rules=writing if place.is_dir() else of_files)
    with contextlib.suppress(OSError):
        rules.allow("/dev", "/proc", rules=of_files)  # CUDA names its threads through /proc
    rules.apply()


def divert(folders: Sequence[Path], scratch: Path, kept: Sequence[Path] = ()) -> None:
    """From now on, send writes in these folders to `scratch`, apart from those in `kept`.

    The process must have one thread. Raises OSError where the system does not allow it.
    """
    mounted = [line.split()[4] for line in Path("/proc/self/mountinfo").read_text().splitlines()]
    hidden = (f"{folder}/".replace(" ", r"\040").replace("//", "/") for folder in folders)
    if os.environ.get(NO_OVERLAY_VARIABLE) or any(m.startswith(h) for h in hidden for m in mounted):
        raise OSError("no overlay")  # it would hide what is mounted inside
    user, group, here = os.getuid(), os.getgid(), Path.cwd()
    try:
        _call("unshare", _NEW_MOUNTS)
        options = "redirect_dir=on"  # or folders could not be renamed
    except PermissionError:
        _call("unshare", _NEW_MOUNTS | _NEW_USERS)
        for name, text in (
            ("setgroups", "deny"),
            ("uid_map", f"{user} {user} 1"),
            ("gid_map", f"{group} {group} 1"),
        ):
            Path("/proc/self", name).write_text(text)
        options = "userxattr"
    _call("mount", None, b"/", None, _RECURSIVE | _PRIVATE, None)
    inner = [place for place in kept if any(map(place.is_relative_to, folders))]
    originals = [os.open(place, os.O_PATH) for place in inner]
    for folder in folders:
        upper, work = (tempfile.mkdtemp(dir=scratch) for _ in range(2))
        Path(upper).chmod(stat.S_IMODE(folder.stat().st_mode) | stat.S_IRWXU)
        os.chdir(folder)  # its name may hold a comma or a colon
        data = os.fsencode(f"lowerdir=.,upperdir={upper},workdir={work},{options}")
        _call("mount", b"overlay", os.fsencode(folder), b"overlay", 0, data)
    for place, original in zip(inner, originals, strict=True):
        source = f"/proc/self/fd/{original}".encode()
        _call("mount", source, os.fsencode(place), None, _BIND, None)
        os.close(original)
    os.chdir(here)


def can_divert(folders: Sequence[Path], scratch: Path, kept: Sequence[Path] = ()) -> bool:
    """Try `divert` in a process of its own, since a failure half way cannot be undone."""
    if (pid := os.fork()) == 0:
        try:
            divert(folders, scratch, kept)
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0


def protect_only(folder: Path, scratch: Path) -> None:
    """From now on, keep this process from changing one folder. It may write anywhere else."""
    load_gpu_driver(scratch)
    if can_divert([folder], scratch):
        with contextlib.suppress(OSError):  # with threads, it is refused before it has begun
            divert([folder], scratch)
            return
    # Landlock can only allow, so it gets all that lies beside the way to the folder.
    beside = []
    for step in (folder, *folder.parents[:-1]):
        with contextlib.suppress(OSError):
            beside += [p for p in step.parent.iterdir() if p != step and not p.is_symlink()]
    tempfile.tempdir = os.environ["TMPDIR"] = str(scratch)
    allow_only([*beside, scratch])


def _call(name: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(ctypes.get_errno(), name)
