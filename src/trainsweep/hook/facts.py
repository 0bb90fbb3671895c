"""What the hook has found out about a training: its settings, its device and its lines."""

from __future__ import annotations

import math
import resource
import sys
from typing import Any

import torch
from torch.utils.data import IterableDataset

from trainsweep.hook.loaders import LoaderPass, is_shuffled
from trainsweep.hook.observer import Observer
from trainsweep.runtime import machine
from trainsweep.runtime.datasets import length
from trainsweep.runtime.loaders import batch_samplers
from trainsweep.runtime.places import is_users, library_folders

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


def loader_facts(feeding: LoaderPass, stand_in: Any) -> dict[str, Any]:
    loader, held = feeding.loader, stand_in and stand_in.held
    is_held = bool(stand_in) and not stand_in.needs_workers
    workers = 0 if is_held else loader.num_workers
    context = loader.multiprocessing_context or torch.multiprocessing
    return {
        "place": feeding.record.place,
        "size": feeding.record.size,
        "epoch_samples": _epoch_samples(feeding),
        "batch_samples": feeding.first_samples,
        "shuffled": is_shuffled(loader),
        "is_held": is_held,
        "saved_seconds": getattr(held, "saved_seconds", 0.0),
        "kept_seconds": getattr(held, "kept_seconds", 0.0),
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
        "world_size": world_size(),
        "has_other_loaders": observer.loaders.data_sets() > 1,
    }


def step_losses(observer: Observer) -> list[float]:
    """For each of the last steps, the sum of the losses of its backward passes."""
    return [sum(map(float, step)) for step in list(observer.losses)[:-1] if step]


def closing_readings(observer: Observer, *, is_scaled: bool) -> dict[str, Any]:
    device, losses = device_of(observer), step_losses(observer)
    on_gpu, peak = device.type == "cuda", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    # Under fp16 the loss is scaled, by a factor that cannot be seen from here.
    loss = sum(losses) / len(losses) if losses and not is_scaled else None
    return {
        "final_loss": loss if loss is None or math.isfinite(loss) else str(loss),
        "peak_memory_bytes": torch.cuda.max_memory_allocated(device) if on_gpu else None,
        "peak_reserved_bytes": torch.cuda.max_memory_reserved(device) if on_gpu else None,
        "peak_host_memory_bytes": max(peak, observer.earlier_peak_bytes),
        "compile_seconds": machine.compile_seconds(),
        "threads": torch.get_num_threads(),
        "batch_norm": machine.has_batch_norm(modules_of(observer)),
        **{name: allowed if on_gpu else None for name, allowed in machine.tf32_in_use().items()},
    }
