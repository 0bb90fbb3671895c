"""Keeping a process and its children from changing files, by the kernel's means.

An overlay diverts the writes in a folder. Landlock refuses those elsewhere.
"""

import contextlib
import ctypes
import itertools
import os
import shutil
import stat
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

from trainsweep.process.syscalls import can_hold

NO_OVERLAY_VARIABLE = "TRAINSWEEP_NO_OVERLAY"
_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_BIND, _RECURSIVE, _PRIVATE = 0x1000, 0x4000, 0x40000
_WITH_TRUNCATION = 3  # the version of Landlock from which it covers that too
SHARED_MEMORY = Path("/dev/shm")  # loader workers and NCCL pass their tensors through it
DRIVER_LOADED = "gpu-driver-loaded"
_MOST_CHECKED_OWNERS = 5000
_START_CUDA = "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)"
_START_CUDA_SECONDS = 120


def usual_caches() -> list[Path]:
    """Where libraries keep their downloads."""
    variables = (
        *("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TRANSFORMERS_CACHE", "TORCH_HOME"),
        *("TORCH_EXTENSIONS_DIR", "XDG_CACHE_HOME", "TIKTOKEN_CACHE_DIR", "NLTK_DATA"),
    )
    home = Path.home()
    named = [home / ".cache", *map(os.environ.get, variables)]
    caches = [Path(place).expanduser() for place in named if place]
    for cache in caches:
        with contextlib.suppress(OSError):
            cache.mkdir(parents=True, exist_ok=True)
    found = {cache.resolve() for cache in (*caches, home / "nltk_data") if cache.is_dir()}
    return sorted(cache for cache in found if found.isdisjoint(cache.parents))


def kernel_caches() -> list[Path]:
    """Where CUDA and Triton keep an index of what they have compiled."""
    places = os.environ.get("CUDA_CACHE_PATH") or "~/.nv", "~/.triton"
    return [path.resolve() for place in places if (path := Path(place).expanduser()).is_dir()]


def landlock_version() -> int:
    """0 where the kernel or the container lacks it."""
    ctypes.set_errno(0)  # the package takes any earlier call's error for its own
    try:
        import landlock

        return int(landlock.landlock_abi_version())
    except Exception:
        return 0


def has_landlock() -> bool:
    """Whether it can stop every kind of write."""
    return landlock_version() >= _WITH_TRUNCATION


def unenforced() -> list[str]:
    """A warning, where the kernel cannot stop all that a trial may try."""
    what = "from the network" + " or from files outside the working folder" * (not has_landlock())
    return [
        f"This system cannot keep a trial's C code or shell commands {what}: that needs Linux 5.5"
        " or later with seccomp. Python's own connections and writes are still stopped."
    ] * (not can_hold())


def load_gpu_driver(scratch: Path) -> None:
    """Start CUDA in a throwaway process, once for the run that has this scratch folder.

    Its first start after a boot loads nvidia-uvm and makes the device files, through the setuid
    nvidia-modprobe. That program gets no rights under Landlock or in a user namespace.
    """
    if not (done := scratch / DRIVER_LOADED).exists():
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
    ctypes.set_errno(0)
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
        if not all(_is_all_own(folder) for folder in folders if folder != SHARED_MEMORY):
            raise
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
    for number, folder in enumerate(folders):
        upper = upper_folder(scratch, number)
        (layer := upper.parent).mkdir(exist_ok=True)
        if folder == SHARED_MEMORY:  # which must stay in memory, and as large as it is
            size = f"size={shutil.disk_usage(folder).total}".encode()
            _call("mount", b"tmpfs", os.fsencode(layer), b"tmpfs", 0, size)
        work = tempfile.mkdtemp(dir=layer)
        upper.mkdir(exist_ok=True)
        upper.chmod(stat.S_IMODE(folder.stat().st_mode) | stat.S_IRWXU)
        os.chdir(folder)  # its name may hold a comma or a colon
        data = os.fsencode(f"lowerdir=.,upperdir={upper},workdir={work},{options}")
        _call("mount", b"overlay", os.fsencode(folder), b"overlay", 0, data)
    for place, original in zip(inner, originals, strict=True):
        source = f"/proc/self/fd/{original}".encode()
        _call("mount", source, os.fsencode(place), None, _BIND, None)
        os.close(original)
    os.chdir(here)


def upper_folder(scratch: Path, number: int) -> Path:
    """Where `divert` sends the writes in this one of its folders."""
    return scratch / f"layer-{number}" / "upper"


def _is_all_own(folder: Path) -> bool:
    """Without root, an overlay cannot write to what has another owner or group."""
    inside = (Path(top, name) for top, some, more in os.walk(folder) for name in (*some, *more))
    found = map(os.lstat, (folder, *itertools.islice(inside, _MOST_CHECKED_OWNERS)))
    return all((own.st_uid, own.st_gid) == (os.getuid(), os.getgid()) for own in found)


def keep_new_files(folders: Sequence[Path], scratch: Path, wanted: Sequence[Path]) -> None:
    """After `divert`, make real what was added to the `wanted` among its folders."""

    def keep(upper: Path, real: Path) -> None:
        for entry in upper.iterdir():
            with contextlib.suppress(OSError):
                if not os.path.lexists(target := real / entry.name):
                    if not entry.is_char_device():  # which marks a deletion
                        draft = real / f".{entry.name}.{os.getpid()}"
                        if entry.is_dir() and not entry.is_symlink():
                            shutil.copytree(entry, draft, True, copy_function=_link_or_copy)
                        else:
                            _link_or_copy(entry, draft)
                        draft.rename(target)
                elif entry.is_dir() and not entry.is_symlink():
                    keep(entry, target)

    for number, folder in enumerate(folders):
        if folder in wanted and (upper := upper_folder(scratch, number)).exists():
            keep(upper, folder)


def _link_or_copy(source: str | Path, target: str | Path) -> None:
    """The source stays, since its overlay may still be in use."""
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, target, follow_symlinks=False)


def can_divert(folders: Sequence[Path], scratch: Path, kept: Sequence[Path] = ()) -> bool:
    """Try `divert` in a process of its own, since a failure half way cannot be undone."""
    with warnings.catch_warnings(action="ignore"):  # the child touches nothing of other threads
        pid = os.fork()
    if pid == 0:
        try:
            divert(folders, Path(tempfile.mkdtemp(dir=scratch)), kept)
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0


def protect_only(folder: Path, scratch: Path) -> None:
    """From now on, keep this process from changing one folder. It may write anywhere else."""
    load_gpu_driver(scratch)
    if can_divert([folder], scratch):
        with contextlib.suppress(OSError):  # with threads, it is refused before it has begun
            divert([folder], Path(tempfile.mkdtemp(dir=scratch)))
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
