"""What the hook has found out about a training: its settings, its device and its lines."""

from __future__ import annotations

import math
import platform
import resource
import sys
from typing import Any

import torch
from torch.utils.data import IterableDataset

from trainsweep.hook import models
from trainsweep.hook.feeding import LoaderSettings
from trainsweep.hook.loaders import LoaderPass, batch_samplers, is_shuffled, settings_of
from trainsweep.hook.observer import Observer, compiled_graphs
from trainsweep.hook.places import is_users, library_folders
from trainsweep.runtime.datasets import length

_FRAMEWORKS = {
    "transformers": "transformers.trainer",
    "lightning": "lightning.pytorch",
    "pytorch_lightning": "pytorch_lightning",
    "accelerate": "accelerate.accelerator",
}


def modules_of(observer: Observer) -> list[Any]:
    found = (model.module() for model in list(observer.models.values()) if model.trains)
    return [module for module in found if module is not None]


def device_of(observer: Observer) -> torch.device:
    weights = (weight for module in modules_of(observer) for weight in module.parameters())
    losses = (loss for step in observer.losses for loss in step)
    return next((t.device for source in (weights, losses) for t in source), torch.device("cpu"))


def world_size() -> int:
    distributed = torch.distributed
    return (
        distributed.get_world_size()
        if distributed.is_available() and distributed.is_initialized()
        else 1
    )


def settings_in_use(
    observer: Observer, own_models: models.ModelSettings, own_loaders: LoaderSettings, passes: int
) -> dict[str, Any]:
    """The settings as they now are. `passes` is the forward passes in a step."""
    modules, on_gpu = modules_of(observer), device_of(observer).type == "cuda"
    found: dict[str, Any] = {
        "accumulation_steps": max(passes, 1),
        "amp": own_models.amp,
        "tf32": on_gpu and models.allows_tf32()["tf32_matmul"],
        "channels_last": models.is_channels_last(modules),
        "cudnn_benchmark": on_gpu and torch.backends.cudnn.benchmark,
        "fused_optimizer": models.is_fused(list(own_models.optimizers.values())),
        "compile": compiled_graphs() > 0,
    }
    gpus = [len(m.device_ids) for m in modules if isinstance(m, torch.nn.DataParallel)]
    if world_size() > 1:
        found.update(parallel="ddp", devices=world_size())
    elif max(gpus, default=0) > 1:
        found.update(parallel="dp", devices=max(gpus))
    if (feeding := observer.feeding) is not None:
        loader = settings_of(feeding.loader)
        found.update(
            batch_size=(loader["batch_size"] or feeding.first_samples) * world_size(),
            num_workers=loader["num_workers"],
            prefetch_factor=loader["prefetch_factor"] or 2,
            pin_memory=bool(on_gpu and loader["pin_memory"]),
            persistent_workers=bool(loader["persistent_workers"]),
            **own_loaders.in_use(feeding.record),
        )
    return found


def loader_facts(feeding: LoaderPass, own_loaders: LoaderSettings) -> dict[str, Any]:
    loader, feed = feeding.loader, own_loaders.feeds.get(feeding.record)
    workers = 0 if feed and feed.read else loader.num_workers
    context = loader.multiprocessing_context or torch.multiprocessing
    return {
        "place": feeding.record.place,
        "size": feeding.record.size,
        "epoch_samples": _epoch_samples(feeding),
        "batch_samples": feeding.first_samples,
        "shuffled": is_shuffled(loader),
        "is_held": bool(feed and feed.read),
        "saved_seconds": feed.saved_seconds if feed else 0.0,
        "kept_seconds": feed.kept_seconds if feed else 0.0,
        "workers": workers,
        "depth": workers * (loader.prefetch_factor or 0),
        "restarts": bool(workers) and not loader.persistent_workers,
        "start_seconds": feeding.start_seconds,
        "start_method": context.get_start_method() if workers else None,
    }


def _epoch_samples(feeding: LoaderPass) -> int | None:
    loader = feeding.loader
    if isinstance(loader.dataset, IterableDataset) or feeding.length is None:
        return feeding.record.size
    whole = feeding.length * feeding.first_samples
    samplers = list(batch_samplers(loader))
    keys = length(getattr(samplers[0], "sampler", None)) if len(samplers) == 1 else None
    return min(whole, keys or whole)


def program_facts(observer: Observer) -> dict[str, Any]:
    files = (
        getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())
    )
    lead = observer.lead
    return {
        "files": sorted({file for file in files if isinstance(file, str) and is_users(file)}),
        "libraries": library_folders(),
        "frameworks": [name for name, module in _FRAMEWORKS.items() if module in sys.modules],
        "model_place": lead and lead.place,
        "optimizer_places": [place for own, place in observer.optimizers if own() is not None],
        "has_convolutions": models.has_convolutions(modules_of(observer)),
        "world_size": world_size(),
        "has_other_loaders": observer.loaders.data_sets() > 1,
    }


def machine_facts(observer: Observer) -> dict[str, Any]:
    device, gpus = device_of(observer), []
    if device.type == "cuda":
        count = torch.cuda.device_count()
        gpus = [torch.cuda.get_device_properties((device.index + n) % count) for n in range(count)]
    vision = getattr(sys.modules.get("torchvision"), "__version__", None)
    return {
        "uuids": [str(getattr(gpu, "uuid", "")) for gpu in gpus],
        "capability": gpus[0].major if gpus else 0,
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


def step_losses(observer: Observer) -> list[float]:
    """For each of the last steps, the sum of the losses of its backward passes."""
    return [sum(map(float, step)) for step in list(observer.losses)[:-1] if step]


def closing_readings(observer: Observer, amp: str) -> dict[str, Any]:
    device, losses = device_of(observer), step_losses(observer)
    on_gpu = device.type == "cuda"
    norms = (part for module in modules_of(observer) for part in module.modules())
    # Under fp16 the loss is scaled, by a factor that cannot be seen from here.
    loss = sum(losses) / len(losses) if losses and amp != "fp16" else None
    return {
        "final_loss": loss if loss is None or math.isfinite(loss) else str(loss),
        "peak_memory_bytes": torch.cuda.max_memory_allocated(device) if on_gpu else None,
        "peak_reserved_bytes": torch.cuda.max_memory_reserved(device) if on_gpu else None,
        "peak_host_memory_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        "compile_seconds": models.compile_seconds(),
        "threads": torch.get_num_threads(),
        "batch_norm": any(
            isinstance(m, torch.nn.modules.batchnorm._BatchNorm) and m.training for m in norms
        ),
        **{name: allowed if on_gpu else None for name, allowed in models.allows_tf32().items()},
    }
