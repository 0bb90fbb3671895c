"""Where one trial of a command runs, such that nothing of the user's is changed or left behind."""

import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterable
from pathlib import Path

from trainsweep.hook import trackers
from trainsweep.hook.limits import Limits
from trainsweep.hook.redirect import RepoCopy
from trainsweep.plan.scratch import SHARED
from trainsweep.process import confinement
from trainsweep.process.confinement import SHARED_MEMORY
from trainsweep.process.tasks import Launch
from trainsweep.script.mirror import mirror
from trainsweep.script.snapshot import ScratchFolder


class Sandbox:
    def __init__(self, launch: Launch, scratch: Path, repo: RepoCopy | None) -> None:
        """`scratch` is the folder that a run's trials share."""
        scratch, self._confined = scratch.resolve(), launch.confined
        self.home = Path(tempfile.mkdtemp(prefix="t", dir=scratch))
        """This trial's own."""
        self.temporary = self.home / "t"  # short, since a socket's path has at most 107 bytes
        self.cache = scratch / SHARED
        for own in (self.temporary, self.cache):
            own.mkdir(exist_ok=True)
        self._original = top = self.folder = Path(launch.folder).resolve()
        if repo is not None:
            self._original, top = Path(repo.repository), Path(repo.copy)
        self.top = self._copy = top
        """What stands for the working folder or, with `repo`, for the repository."""
        self.mirror: Path | None = None
        self._diverted: list[Path] = []
        self._kept: list[Path] = []
        self._caches: list[Path] = []
        self._is_online = launch.allow_network or not launch.confined
        if launch.confined:
            confinement.load_gpu_driver(scratch)
            self._began = (scratch / confinement.DRIVER_LOADED).stat().st_mtime
            self._kept = [Path(place).resolve() for place in launch.allowed]
            # A cache that holds the working folder stays protected.
            caches = (c for c in confinement.usual_caches() if not self._original.is_relative_to(c))
            self._caches = [c for c in caches if not any(map(c.is_relative_to, self._kept))]
            self._kept += [*confinement.kernel_caches(), *SHARED_MEMORY.glob("cuda.*")]
            inner = self.folder.relative_to(self._original)
            (top / inner).mkdir(parents=True, exist_ok=True)
            self._choose_overlays(list(dict.fromkeys([top, self._original])), scratch)
            self.folder = self.top / inner
        self._writable = [self.home, self.cache, *self._diverted, *self._kept]
        self._writable += [*self._caches, SHARED_MEMORY]

    def _choose_overlays(self, working: list[Path], scratch: Path) -> None:
        """Without one, the working folder is mirrored, and the others are guarded call by call."""
        others = [SHARED_MEMORY, *self._caches]
        others = [o for o in others if not any(p.is_relative_to(o) for p in (scratch, *working))]
        others = [o for o in others if o not in self._kept and not o.is_relative_to(working[-1])]
        for self._diverted in ([*working, *others], working, others, []):
            if not self._diverted or confinement.can_divert(self._diverted, self.home, self._binds):
                break
        if self.top not in self._diverted:
            self.mirror = self.home / "m"
            self.top = mirror(self.top, self.mirror, [*self._kept, *self._caches, scratch])

    @property
    def _binds(self) -> list[Path]:
        """What stays real within an overlay."""
        return [*self._kept, *(cache for cache in self._caches if cache not in self._diverted)]

    def layers(self, root: Path) -> list[ScratchFolder]:
        """The trial's own files, where `root` is that of a process in the sandbox."""
        home = root / self.home.relative_to("/")
        own = [ScratchFolder(folder, folder) for folder in (self.temporary, self.mirror) if folder]
        return own + [
            ScratchFolder(
                root / folder.relative_to("/"), confinement.upper_folder(home, number), folder
            )
            for number, folder in enumerate(self._diverted)
            if folder not in self._caches
        ]

    @property
    def limits(self) -> Limits | None:
        if not self._confined:
            return None
        real = set(self._caches) | {SHARED_MEMORY}
        return Limits(
            writable=[*map(str, self._writable), "/dev", "/proc"],
            add_only=sorted(map(str, real - set(self._diverted) - set(self._kept))),
            exempt=list(map(str, [*self._kept, self.home.parent])),
            began=self._began,
            supervisor=None if self._is_online else os.getpid(),
        )

    def enter(self) -> None:
        """Confine this process, which is about to become the command."""
        if self._diverted:
            confinement.divert(self._diverted, self.home, self._binds)
        os.chdir(self.folder)
        if self._confined:
            confinement.allow_only(self._writable)

    def environment(self) -> dict[str, str]:
        own = {name: str(self.temporary) for name in ("TMPDIR", "TMP", "TEMP")}
        moved = {name: self.inward(value) for name, value in os.environ.items()}
        moved["PATH"] = os.environ.get("PATH", os.defpath)  # an environment stays where it is
        for name in trackers.OF_THE_USERS_RUN:
            moved.pop(name, None)
        if not self._is_online:  # torchrun would look its host up by name
            moved = {"PET_LOCAL_ADDR": "127.0.0.1"} | moved | trackers.OFFLINE
        return moved | own | trackers.variables(self.temporary) | {"PWD": str(self.folder)}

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

    def remove_shared_by(self, pids: Iterable[int]) -> None:
        """Delete the tensors that these killed processes shared."""
        for pid in pids:
            for file in SHARED_MEMORY.glob(f"torch_{pid}_*"):
                file.unlink(missing_ok=True)

    def keep_downloads(self) -> None:
        confinement.keep_new_files(self._diverted, self.home, self._caches)

    def remove(self) -> None:
        """Keep new downloads, and delete all else that it wrote."""
        for parent, folders, _ in os.walk(self.home):  # an overlay's are not open to their owner
            for folder in (Path(parent, name) for name in folders):
                if not folder.is_symlink() and not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
                    folder.chmod(stat.S_IRWXU)
        self.keep_downloads()
        shutil.rmtree(self.home, ignore_errors=True)
