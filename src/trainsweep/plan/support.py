"""Which settings a machine can run, decided before any process is spent on them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trainsweep.optimizations import BY_SETTING
from trainsweep.plan.settings import AXES, DEFAULTS, Flat, Settings


@dataclass(frozen=True)
class Hardware:
    gpus: int = 0
    """Usable GPUs: 0 when training on the CPU."""
    capability: int = 0
    """The major number of the GPU's compute capability."""
    nodes: int = 1

    @classmethod
    def of(cls, machine: Mapping[str, Any]) -> "Hardware":
        """From a machine's facts, as a result stores them."""
        gpus = max(len(machine.get("gpus") or ()), 1) if machine.get("gpu") else 0
        capability = int(float(machine.get("compute_capability") or 8)) if gpus else 0
        return cls(gpus, capability, machine.get("nodes") or 1)


def skip_reason(settings: Settings, hardware: Hardware) -> str | None:
    """Why these settings cannot take effect on this hardware, or None if they can."""
    if settings.parallel == "ddp" and (reason := _ranks_skip_reason(settings, hardware)):
        return reason
    values = {key: getattr(settings, key) for key in AXES}
    names = {key: key if value is True else f'{key} = "{value}"' for key, value in values.items()}
    if not hardware.gpus:
        needed = [names[key] for key in AXES if values[key] in BY_SETTING[key].needs_cuda]
        return f"A CUDA device is needed for {', '.join(needed)}." if needed else None
    for key in AXES:
        if hardware.capability < (least := BY_SETTING[key].needs_capability.get(values[key], 0)):
            has = f"this GPU has {hardware.capability}"
            return f"{names[key]} needs compute capability {least}; {has}."
    return _data_parallel_skip_reason(settings, hardware) if settings.parallel == "dp" else None


def lacking(baseline: Flat, hardware: Hardware) -> dict[str, str]:
    """The baseline's settings that this hardware lacks, each with a warning that it is left out."""
    found = {}
    for key in AXES:
        value = baseline.get(key, DEFAULTS[key])
        least, gpus = BY_SETTING[key].needs_capability.get(value, 0), hardware.gpus
        if key == "devices" and baseline.get("parallel") == "ddp":
            gpus *= hardware.nodes
        if not gpus and value in BY_SETTING[key].needs_cuda:
            need = "a CUDA device"
        elif gpus and hardware.capability < least:
            need = f"compute capability {least}"
        elif key == "devices" and value != "all" and 0 < gpus < value:
            need = f"{value} GPUs"
        else:
            continue
        name = key if value is True else f"{key} = {json.dumps(value)}"
        found[key] = f"The baseline runs without {name}, which needs {need}."
    return found


def replica_count(settings: Settings, hardware: Hardware) -> int:
    """Count the model's replicas. On one GPU, "all" is two, to show DataParallel's overhead."""
    if settings.parallel == "none":
        return 1
    if settings.parallel == "ddp" and settings.devices == "all":
        return max(hardware.gpus * hardware.nodes, 1 if hardware.gpus else max(hardware.nodes, 2))
    return max(hardware.gpus, 2) if settings.devices == "all" else settings.devices


def _ranks_skip_reason(settings: Settings, hardware: Hardware) -> str | None:
    ranks, nodes = replica_count(settings, hardware), hardware.nodes
    if hardware.gpus and ranks > hardware.gpus * nodes:
        return f"It needs {ranks} GPUs, one for each rank, and there are {hardware.gpus * nodes}."
    if ranks % nodes:
        return f"{ranks} ranks cannot be shared evenly among {nodes} nodes."
    if settings.cuda_graph:
        return 'A CUDA graph is not captured together with parallel = "ddp". Use compile instead.'
    if settings.batch_size == "max" and nodes > 1:
        return 'batch_size = "max" is not searched over several nodes. Give a number.'
    return None


def _data_parallel_skip_reason(settings: Settings, hardware: Hardware) -> str | None:
    if settings.devices != "all" and settings.devices > hardware.gpus:
        return f"devices = {settings.devices}, but this machine has {hardware.gpus}."
    if settings.cuda_graph:
        return "A CUDA graph cannot capture DataParallel, which starts threads in every step."
    if settings.compile:
        return "DataParallel's replicas run in threads of their own, which compile does not reach."
    replicas = replica_count(settings, hardware)
    if settings.batch_size != "max" and settings.batch_size < replicas:
        return f"A batch of {settings.batch_size} cannot be split among {replicas} replicas."
    return None
