"""What torch says of the machine and of itself, in the process that trains."""

from __future__ import annotations

import mmap
import platform
import sys
from pathlib import Path
from typing import Any

import torch


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured. Asking does not start CUDA."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def device_facts(device: torch.device) -> dict[str, Any]:
    """The `machine` as a result stores it, and its GPUs' `uuids`, from this device on."""
    count = torch.cuda.device_count() if device.type == "cuda" else 0
    gpus = [torch.cuda.get_device_properties((device.index + n) % count) for n in range(count)]
    vision = getattr(sys.modules.get("torchvision"), "__version__", None)
    return {
        "uuids": [str(getattr(gpu, "uuid", "")) for gpu in gpus],
        "machine": {
            "device": str(device),
            "gpu": gpus[0].name if gpus else None,
            "gpus": [gpu.name for gpu in gpus],
            "gpu_memory_bytes": gpus[0].total_memory if gpus else None,
            "compute_capability": f"{gpus[0].major}.{gpus[0].minor}" if gpus else None,
            "cuda": torch.version.cuda if gpus else None,
            "cudnn": torch.backends.cudnn.version() if gpus else None,
            "torch": str(torch.__version__),
            "torchvision": vision and str(vision),
            "python": platform.python_version(),
        },
    }


def memory_in_use() -> dict[str, int | None]:
    """This process's own bytes. Files that it has mapped do not count."""
    _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
    gpu = torch.cuda.memory_allocated() if torch.cuda.is_initialized() else None
    return {"main": (resident - shared) * mmap.PAGESIZE, "GPU": gpu}


def tf32_in_use() -> dict[str, bool]:
    cudnn: Any = torch.backends.cudnn
    try:
        precisions = torch.backends.cuda.matmul.fp32_precision, cudnn.conv.fp32_precision
        allowed = [precision == "tf32" for precision in precisions]
    except AttributeError:  # before torch 2.9
        allowed = [torch.backends.cuda.matmul.allow_tf32, cudnn.allow_tf32]
    return {"tf32_matmul": allowed[0], "tf32_convolution": allowed[1]}


def compiled_graphs() -> int:
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return int(counters["stats"]["unique_graphs"]) if "stats" in counters else 0


def compile_seconds() -> float | None:
    spent: Any = getattr(sys.modules.get("torch._dynamo.utils"), "calculate_time_spent", dict)
    return spent().get("total_wall_time") if compiled_graphs() else None


def has_batch_norm(models: list[Any]) -> bool:
    parts = (part for model in models for part in model.modules())
    return any(isinstance(m, torch.nn.modules.batchnorm._BatchNorm) and m.training for m in parts)
