"""Where one trial of a command runs, such that nothing of the user's is changed or left behind."""

import os
import re
import shutil
import stat
import tempfile
from collections.abc import Sequence
from pathlib import Path

from trainsweep.hook import trackers
from trainsweep.hook.redirect import RepoCopy
from trainsweep.process import confinement
from trainsweep.process.tasks import Launch
from trainsweep.script.mirror import mirror

_SHARED_MEMORY = Path("/dev/shm")  # loader workers and NCCL pass their tensors through it


class Sandbox:
    def __init__(self, launch: Launch, scratch: Path, repo: RepoCopy | None) -> None:
        """`scratch` is the folder that a run's trials share."""
        scratch, self._confined = scratch.resolve(), launch.confined
        self.home = Path(tempfile.mkdtemp(prefix="t", dir=scratch))
        """This trial's own."""
        self._temporary = self.home / "t"  # short, since a socket's path has at most 107 bytes
        self.cache = scratch / "shared"
        for own in (self._temporary, self.cache):
            own.mkdir(exist_ok=True)
        self._original = top = self.folder = Path(launch.folder).resolve()
        if repo is not None:
            self._original, top = Path(repo.repository), Path(repo.copy)
        self.top = self._copy = top
        """What stands for the working folder or, with `repo`, for the repository."""
        self.mirror: Path | None = None
        self._diverted: list[Path] = []
        self._kept: list[Path] = []
        if launch.confined:
            confinement.load_gpu_driver(scratch)
            self._kept = [Path(place).resolve() for place in launch.allowed]
            # A cache that holds the working folder stays protected.
            self._kept += [
                c for c in confinement.usual_caches() if not self._original.is_relative_to(c)
            ]
            inner = self.folder.relative_to(self._original)
            (top / inner).mkdir(parents=True, exist_ok=True)
            self._diverted = list(dict.fromkeys([top, self._original]))
            if not confinement.can_divert(self._diverted, self.home, self._kept):
                self._diverted, self.mirror = [], self.home / "m"
                self.top = mirror(top, self.mirror, [*self._kept, scratch])
            self.folder = self.top / inner
        self._writable = [self.home, self.cache, *self._diverted, *self._kept, _SHARED_MEMORY]

    def allow(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._writable.append(folder.resolve())

    @property
    def writable(self) -> list[str] | None:
        return [*map(str, self._writable), "/dev", "/proc"] if self._confined else None

    def enter(self) -> None:
        """Confine this process, which is about to become the command."""
        if self._diverted:
            confinement.divert(self._diverted, self.home, self._kept)
        os.chdir(self.folder)
        if self._confined:
            confinement.allow_only(self._writable)

    def environment(self) -> dict[str, str]:
        own = {name: str(self._temporary) for name in ("TMPDIR", "TMP", "TEMP")}
        moved = {name: self.inward(value) for name, value in os.environ.items()}
        moved["PATH"] = os.environ.get("PATH", os.defpath)  # an environment stays where it is
        return moved | own | trackers.variables(self._temporary) | {"PWD": str(self.folder)}

    def inward(self, text: str) -> str:
        """The text with each path into the user's folder leading into the trial's."""
        if not self._confined or self.top == self._original or self._original == Path("/"):
            return text
        whole = rf"(?<![^\s=:,'\"]){re.escape(str(self._original))}(?![^\s/:,'\"])"
        return re.sub(whole, lambda _: str(self.top), text)

    def outward(self, text: str) -> str:
        """The text with each path into the trial's folder leading into the user's."""
        for top in (self.top, self._copy):
            text = text.replace(str(top), str(self._original))
        return text.replace(str(self.mirror), "") if self.mirror else text

    def remove(self, pids: Sequence[int]) -> None:
        """Delete all that the trial wrote, and the shared memory of these killed processes."""
        for pid in pids:
            for file in _SHARED_MEMORY.glob(f"torch_{pid}_*"):
                file.unlink(missing_ok=True)
        for parent, folders, _ in os.walk(self.home):  # an overlay's are not open to their owner
            for folder in (Path(parent, name) for name in folders):
                if not folder.is_symlink() and not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
                    folder.chmod(stat.S_IRWXU)
        shutil.rmtree(self.home, ignore_errors=True)
