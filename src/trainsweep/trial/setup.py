"""A job's workload and loop, built and warmed up until nothing is left that happens only once."""

import resource
from dataclasses import replace
from pathlib import Path

import psutil
import torch

from trainsweep.errors import Unsupported
from trainsweep.plan.settings import Settings, from_flat, to_flat
from trainsweep.process.jobs import Channel, Job
from trainsweep.process.tasks import Train
from trainsweep.result.files import replacing
from trainsweep.runtime.datasets import length
from trainsweep.sensors.machine import usable_cores
from trainsweep.training.graph import WARM_UP_UPDATES
from trainsweep.training.group import rank_device, under_torchrun
from trainsweep.training.loading import build_workload
from trainsweep.training.loop import Loop
from trainsweep.training.order import WARM_UP_EPOCH, Pass
from trainsweep.training.preparation import choose_device, free_memory, shares_host_memory
from trainsweep.training.workload import Workload

_MOST_WARM_UP_PASSES = 16  # fp16's loss scale halves from 2**16 until an update gets through


def device_for(job: Job) -> torch.device:
    """The job's device, made current, with as many threads as there are usable cores."""
    torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))
    settings = from_flat(job.settings)
    # Until the workload's baseline has been read, a rank may not know that it is one.
    is_rank = settings.parallel == "ddp" or (under_torchrun() and "parallel" not in job.settings)
    return rank_device(job.device) if is_rank else choose_device(job.device)


def workload_for(job: Job) -> tuple[Workload, Settings, torch.device]:
    assert job.workload is not None
    settings, device = from_flat(job.settings), device_for(job)
    workload = build_workload(
        job.workload, settings=settings, data=job.data, device=device, seed=job.seed
    )
    return workload, settings, device


def with_baseline(job: Job) -> Job:
    """The job with its settings laid over the workload's own baseline."""
    return replace(job, settings={**to_flat(workload_for(job)[0].baseline), **job.settings})


def loop_for(job: Job) -> Loop:
    workload, settings, device = workload_for(job)
    if job.limit_memory:
        _limit_memory(device)
    size = length(workload.dataset if workload.sampler is None else workload.sampler)
    if size and not workload.batch_sampler and isinstance(settings.batch_size, int):
        needed = settings.batch_size * settings.accumulation_steps
        if needed > size:
            holder = "data set" if workload.sampler is None else "sampler"
            raise Unsupported(f"An update needs {needed:,} samples, and the {holder} has {size:,}.")
    return Loop(workload, settings, device, job.seed, is_real=isinstance(job.task, Train))


def warm_up(loop: Loop, channel: Channel, start: float = 0.0, *, brief: bool = False) -> None:
    """Run short passes, each with the epoch's last batch, until set-up work is over.

    With `brief`, one full update will do where the second is like the first. It
    does not show that the case fits, as the optimizer's state comes only at its end.
    """
    settings = loop.settings
    slow = settings.compile or settings.cudnn_benchmark
    first = 1 if brief and not (slow or settings.channels_last or loop.graph) else 2
    for number in range(_MOST_WARM_UP_PASSES):
        updates = WARM_UP_UPDATES if number else first
        channel.progress()
        for batch in loop.batches(Pass(WARM_UP_EPOCH + number, (start + 0.5) % 1, updates)):
            channel.progress(setup=slow)
            loop.step(batch)
            channel.progress()
        loop.pacer.wait()
        if number == 0:  # cuDNN's search and compile's tuning borrow memory that training does not
            for index in set(loop.replicas):
                torch.cuda.reset_peak_memory_stats(index)
        if loop.run.idle_reason() is None and loop.skipped_updates < loop.updates:
            break
    if reason := loop.run.idle_reason():
        raise Unsupported(reason)
    if settings.compile:
        _stop_compile_workers()


def gpu_uuids(loop: Loop) -> list[str]:
    return [str(torch.cuda.get_device_properties(i).uuid) for i in dict.fromkeys(loop.replicas)]


def save_weights(model: torch.nn.Module, path: Path) -> None:
    """Save the weights on the host and in the usual layout, so that they load anywhere."""
    weights = {
        name: value.cpu().contiguous() if isinstance(value, torch.Tensor) else value
        for name, value in model.state_dict().items()
    }
    with replacing(path) as draft, draft.open("wb") as file:
        torch.save(weights, file)


def _limit_memory(device: torch.device) -> None:
    """Cap this process's memory, so that too large a batch fails and spares the machine."""
    if device.type == "cuda":
        if shares_host_memory(device):
            total = torch.cuda.get_device_properties(device).total_memory
            torch.cuda.set_per_process_memory_fraction(
                min(0.8 * free_memory(device) / total, 1.0), device
            )
        return
    limit = psutil.Process().memory_info().data + int(0.8 * free_memory(device))
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if soft == resource.RLIM_INFINITY or limit < soft:
        resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))


def _stop_compile_workers() -> None:
    """End Inductor's workers, whose start-up would count as the case's CPU load."""
    from torch._inductor.async_compile import shutdown_compile_workers

    shutdown_compile_workers()
