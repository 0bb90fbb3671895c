"""One trial, as its own process sees it: set up, warm up, time, and check that it trained."""

import contextlib
import math
import os
import resource
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from trainsweep.errors import Diverged
from trainsweep.process.failures import cuda_memory_summary
from trainsweep.process.jobs import Channel, Job
from trainsweep.process.tasks import Timed, TimeTrial
from trainsweep.result.readings import Readings
from trainsweep.runtime import machine
from trainsweep.runtime.batches import to_device
from trainsweep.runtime.capture import idle_pool_bytes
from trainsweep.runtime.counts import Counts
from trainsweep.sensors.processes import ProcessTree
from trainsweep.training.flops import count_flops, example_batch
from trainsweep.training.loading import seed_everything
from trainsweep.training.loop import Loop
from trainsweep.training.order import Pass
from trainsweep.training.reading import read_example
from trainsweep.training.rereading import rereading_saves
from trainsweep.trial.clock import Clock, Timing
from trainsweep.trial.leaks import find_leaks, leak_notes, memory_in_use
from trainsweep.trial.sampling import time_epochs
from trainsweep.trial.setup import loop_for, warm_up

_FINAL_LOSSES = 10
_MOST_TIMINGS = 3


def measure(job: Job, task: TimeTrial, channel: Channel) -> Timed:
    number, start = task.number, task.start
    began = time.perf_counter()
    loop = loop_for(job)
    initial = _checksums(loop.source.workload.model)
    channel.progress(setup=True)
    saving = rereading_saves(loop.source, seed=int(start * 2**32) + number)
    # On a CPU an update takes long. On a GPU it does not, and the second one still allocates.
    warm_up(loop, channel, start, brief=not loop.replicas and loop.group.size == 1)
    compile_seconds = machine.compile_seconds() if loop.settings.compile else None
    setup_seconds = time.perf_counter() - began - (compile_seconds or 0)

    losses: deque[Tensor] = deque(maxlen=_FINAL_LOSSES)

    def observe(loss: Tensor) -> None:
        """Keep the loss and report progress, which is all that the timed loop adds to training."""
        losses.append(loss)
        channel.beat()

    tree = ProcessTree(os.getpid())
    clock = Clock(loop, channel, tree, observe, task.far_slower)
    memory = memory_in_use(loop)
    warm_up_peaks = {gpu: torch.cuda.max_memory_allocated(gpu) for gpu in loop.replicas}
    warm_up_reserved = max(map(torch.cuda.max_memory_reserved, loop.replicas), default=0)
    for gpu in loop.replicas:
        torch.cuda.reset_peak_memory_stats(gpu)
    notes = []
    for _ in range(_MOST_TIMINGS):  # a new shape may set off one more compilation
        graphs, updates, skipped = machine.compiled_graphs(), loop.updates, loop.skipped_updates
        sampled = time_epochs(clock.time, task, loop.group, saving)
        if all(loop.group.gather(machine.compiled_graphs() == graphs)):
            break
    else:
        notes.append("compile kept recompiling, and that time is part of the throughput.")

    timing, first_epoch = sampled.timing, sampled.first_epoch_seconds_per_sample
    if timing.epoch_share is None:
        notes.append(
            "The data has no length, so this is the steady rate, without an epoch's start. Give"
            " the data set a __len__, or the workload steps_per_epoch."
        )
    readings = {
        **_clock_readings(loop, timing),
        **_memory_readings(loop, warm_up_peaks, warm_up_reserved),
        **_applied(loop),
        "first_epoch_samples_per_second": first_epoch and 1 / first_epoch,
        "setup_seconds": setup_seconds,
        "compile_seconds": compile_seconds,
        "updates": loop.updates - updates,
        "skipped_updates": loop.skipped_updates - skipped,
    }
    trees = loop.group.gather(clock.tree_memory_bytes or tree.memory_bytes())
    together = max(sum(filter(None, trees)), readings["peak_host_memory_bytes"])
    readings["peak_tree_memory_bytes"] = together if all(trees) else None
    if loop.graph is not None:  # each replay overwrote the loss of the one before
        updates = math.ceil(_FINAL_LOSSES / loop.settings.accumulation_steps)
        for batch in loop.batches(Pass(number + 1, start, updates)):
            observe(loop.step(batch))
    final_loss = float(torch.stack([loss.float() for loss in losses]).mean())
    readings["final_loss"] = loop.group.mean(final_loss)
    _require_training(loop, readings["final_loss"], initial)
    losses.clear()
    seconds_per_sample = timing.seconds_per_sample
    worth_more = loop.group.gather(seconds_per_sample < task.far_slower)[0]
    first = worth_more and number == 0  # a leak is the code's, so one trial shows it
    leaks = find_leaks(loop, channel, memory, readings["updates"]) if first else {}
    readings |= {f"{kind}_leak_bytes_per_step": leaks.get(kind) for kind in ("gpu", "host")}
    readings |= cuda_memory_summary() if any(leaks.values()) else {}
    if number == 0 or loop.group.size > 1:
        channel.progress(setup=True)
        readings |= _flops_and_solo_step(loop)
    if worth_more and task.counts:
        readings |= _counts(loop)
    notes += [*sampled.notes, *loop.notes(), *leak_notes(leaks)]
    return Timed(seconds_per_sample, timing.weights, timing.total("samples"), readings, notes)


def _clock_readings(loop: Loop, timing: Timing) -> Readings:
    seconds, cpu_seconds = (
        timing.total("seconds"),
        sum(loop.group.gather(timing.total("cpu_seconds"))),
    )
    waited = max(loop.group.gather(timing.total("wait_seconds")))
    return {
        "cpu_cores": cpu_seconds / seconds,
        "cpu_seconds_per_sample": cpu_seconds / timing.total("samples"),
        "data_wait_share": min(waited / seconds, 1.0),
        "epoch_share": timing.epoch_share,
        "epoch_start_seconds": timing.epoch_start_seconds,
        "timed_seconds": timing.clocked_seconds,
        "timed_samples": timing.marks[-1].samples - timing.marks[0].samples,
    }


def _memory_readings(loop: Loop, warm_up_peaks: dict[int, int], warm_up_reserved: int) -> Readings:
    def each(read: Callable[[int], int]) -> list[int]:
        own = [read(gpu) for gpu in dict.fromkeys(loop.replicas)]
        return [value for rank in loop.group.gather(own) for value in rank]

    def peak(gpu: int) -> int:
        """The GPU's peak, with the memory that a graph keeps while the short batch runs."""
        timed = torch.cuda.max_memory_allocated(gpu) + idle_pool_bytes(gpu)
        return max(timed, warm_up_peaks[gpu])

    allocated, host = each(peak), resource.getrusage(resource.RUSAGE_SELF)
    reserved = each(lambda gpu: max(torch.cuda.max_memory_reserved(gpu), warm_up_reserved))
    return {
        "peak_memory_bytes": max(allocated, default=None),
        "peak_memory_bytes_each": allocated or None,
        "peak_reserved_bytes": max(reserved, default=None),
        "peak_host_memory_bytes": max(loop.group.gather(host.ru_maxrss * 1024)),
    }


def _applied(loop: Loop) -> Readings:
    """What the settings came to on this machine."""
    gpus = len(set(loop.replicas))
    return {
        "batch_size_used": loop.source.batch_size,
        "devices_used": max(gpus, loop.group.size),
        "overhead_only": loop.settings.parallel == "dp" and gpus == 1,
        "batch_norm": machine.has_batch_norm(loop.run.models),
        "repeats_samples": loop.feed.repeats_samples,
        "epoch_samples": loop.source.epoch_samples,
        "tokens_per_sample": loop.source.workload.tokens_per_sample,
        "threads": torch.get_num_threads(),
        "start_method": loop.feed.start_method,
        **{name: allowed if gpus else None for name, allowed in machine.tf32_in_use().items()},
    }


def _flops_and_solo_step(loop: Loop) -> Readings:
    """Count FLOPs and time a step without the other ranks. It disturbs the model, so it is last."""
    source, objective = loop.source, loop.objective
    # A custom collate may pad by the batch's size, and a pace needs a real batch.
    whole = source.workload.collate or loop.group.size > 1
    flops = pace = None
    # The counter cannot follow every model, and then the timing still stands.
    with contextlib.suppress(Exception), loop.learner.odd_batch():
        samples, batch = example_batch(
            source.workload,
            source.own_batch_size if whole else min(source.batch_size, 2),
            source.device,
        )
        counted = count_flops(objective, batch, samples)
        flops = counted and (counted.forward + counted.backward or None)
        times = []
        for _ in range(5 if loop.group.size > 1 else 0):
            began = time.perf_counter()
            objective(batch).backward()
            loop.pacer.wait()
            times.append(time.perf_counter() - began)
        pace = min(times, default=None)
    paces = loop.group.gather(pace)
    return {"flops_per_sample": flops, "solo_step_seconds_each": paces if all(paces) else None}


def _counts(loop: Loop) -> Readings:
    """Count what one update does, on a batch that is the same in every trial."""
    source, settings = loop.source, loop.settings
    # Counting runs a step eagerly and in one thread, which would not be these cases' step.
    if settings.compile or settings.cuda_graph or settings.parallel != "none":
        return {}
    with contextlib.suppress(Exception):
        seed_everything(0)
        samples = read_example(source.workload, source.dataset, source.batch_size)[1]
        batch = to_device(source.collate(samples), source.device)
        counts = Counts(on_gpu=bool(loop.replicas))
        with counts.counting():
            for _ in range(settings.accumulation_steps):
                loop.step(batch)
        return counts.readings()
    return {}


def _require_training(loop: Loop, final_loss: float, initial: list[int]) -> None:
    model = loop.source.workload.model
    if not math.isfinite(final_loss):
        raise Diverged(f"The loss turned {'NaN' if math.isnan(final_loss) else 'infinite'}.")
    if loop.skipped_updates == loop.updates:
        raise Diverged(
            "No update: fp16 overflowed at every loss scale. Try bf16, where the GPU has it."
        )
    if any(weight.isnan().any() for weight in _weights(model)):
        raise Diverged("The weights turned NaN.")
    if _checksums(model) == initial:
        raise Diverged("No update: the weights never changed. Check the optimizer and its rate.")


def _weights(model: nn.Module) -> Iterator[Tensor]:
    """Yield each trained weight on the host, where the copy costs the GPU no memory."""
    for weight in model.parameters():
        if weight.requires_grad and not nn.parameter.is_lazy(weight):
            yield weight.detach().cpu()


def _checksums(model: nn.Module) -> list[int]:
    return [zlib.crc32(w.reshape(-1).view(torch.uint8).numpy().data) for w in _weights(model)]
