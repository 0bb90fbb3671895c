"""The GPUs that a driver has, and which of them a process would use."""

import re
from dataclasses import dataclass

UNNAMED = "an NVIDIA GPU whose name cannot be read"
BUSY_PERCENT = 10  # of utilisation. A desktop at rest shows a few percent
_SEVERAL_INSTANCES_FROM = 570  # the first driver under which a process sees more than one


@dataclass(frozen=True)
class GpuInfo:
    """A GPU, or one of the instances that MIG (Multi-Instance GPU) divides it into."""

    uuid: str
    name: str
    capability: tuple[int, int] | None = None
    processes: int | None = None
    throttling: tuple[str, ...] | None = None
    instances: tuple["GpuInfo", ...] = ()
    mig_ids: tuple[int, int] | None = None
    """Of an instance: the ids of its GPU instance and of its compute instance."""
    utilization: float | None = None
    process_names: tuple[str, ...] = ()

    @property
    def in_use(self) -> bool:
        """Whether it has processes, and they are not known to be idle."""
        idle = self.utilization is not None and self.utilization < BUSY_PERCENT
        return bool(self.processes) and not idle


@dataclass(frozen=True)
class Driver:
    """What the driver sees, whether or not torch can use it."""

    version: str | None = None
    cuda_major: int | None = None
    gpus: tuple[GpuInfo, ...] = ()
    error: str | None = None

    @property
    def broken(self) -> bool:
        """Whether a driver is installed and does not answer. `error` is then NVML's reason."""
        return bool(self.error) and not re.search("not (found|loaded)", str(self.error), re.I)

    def visible_gpus(self, visible: str | None) -> list[GpuInfo]:
        """Return the GPUs that `visible` (CUDA_VISIBLE_DEVICES) selects, or all if unsure.

        Under MIG these are instances: their parent's readings say nothing of a process.
        """
        names = [name.strip() for name in (visible or "").split(",") if name.strip()]
        if named := [name.removeprefix("MIG-") for name in names if name.startswith("MIG-")]:
            return [gpu for name in named for gpu in self._instances_called(name)]
        kinds = {gpu.name for gpu in self.gpus}
        mixed = len(kinds) > 1 or UNNAMED in kinds  # then CUDA's order need not be NVML's
        if visible is not None and mixed and any(name.isdecimal() for name in names):
            return [part for gpu in self.gpus for part in gpu.instances or [gpu]]
        uuids = tuple(name.removeprefix("GPU-") for name in names if name.startswith("GPU-"))
        chosen = [
            gpu
            for index, gpu in enumerate(self.gpus)
            if visible is None or str(index) in names or gpu.uuid.startswith(uuids)
        ]
        usable = [part for gpu in chosen for part in _first_of_each(gpu.instances) or [gpu]]
        release = (self.version or "").partition(".")[0]
        if release.isdecimal() and int(release) < _SEVERAL_INSTANCES_FROM:
            # There CUDA takes the first instance, and then sees no whole GPU.
            return next(([gpu.instances[0]] for gpu in chosen if gpu.instances), usable)
        return usable

    def _instances_called(self, name: str) -> list[GpuInfo]:
        """Find an instance by the start of its UUID, or by the older form GPU-UUID/GI/CI."""
        if self.gpus and not any(gpu.instances for gpu in self.gpus):
            return [GpuInfo(name, "a MIG instance")]  # we may not list them, yet may read our own
        parent, *ids = name.removeprefix("GPU-").split("/")
        return [
            instance
            for gpu in self.gpus
            for instance in gpu.instances
            if instance.uuid.startswith(name)
            or (gpu.uuid.startswith(parent) and ids == [*map(str, instance.mig_ids or "?")])
        ]


def _first_of_each(instances: tuple[GpuInfo, ...]) -> list[GpuInfo]:
    """Of each GPU instance, CUDA uses the first compute instance."""
    first: dict[object, GpuInfo] = {}
    for instance in instances:
        first.setdefault(instance.mig_ids[0] if instance.mig_ids else instance.uuid, instance)
    return list(first.values())
