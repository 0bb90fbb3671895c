"""Measure the host's work for a replayed step, beside the graph itself. Exits 1 on a miss.

It needs a GPU. The counts are the same on a simulated one, but its times are no figures.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from trainsweep import Settings, Trainer, Workload
from trainsweep.training.order import Pass

STEPS, BATCH = 781, 64  # an epoch of CIFAR-10, without its short batch
SETTINGS = Settings(
    batch_size=BATCH, data_on="device", fused_optimizer=True, cuda_graph=True, sleep_on_sync=True
)


class Operators(TorchDispatchMode):
    """Counts the operators that are not mere views."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not func.is_view
        return func(*args, **(kwargs or {}))


def operators(epoch: Callable[[], None]) -> float:
    seen = Operators()
    with seen:
        epoch()
    return seen.count / STEPS


def python_calls(epoch: Callable[[], None]) -> float:
    events: list[str] = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    epoch()
    sys.setprofile(None)
    return events.count("call") / STEPS


def seconds(epoch: Callable[[], None]) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    epoch()
    return (time.perf_counter() - began) / STEPS


def plain_epoch(graph: torch.cuda.CUDAGraph, index: torch.Tensor) -> None:
    """The tuned epoch of `plain_loop.py`."""
    marks = []
    for number, batch in enumerate(torch.randperm(STEPS * BATCH, device="cuda").view(-1, BATCH)):
        index.copy_(batch)
        graph.replay()
        if number % 16 == 15:
            marks.append(torch.cuda.Event(blocking=True))
            marks[-1].record()
            if len(marks) > 1:
                marks.pop(0).synchronize()


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("error: this check needs a GPU.")
    pixels = torch.randint(256, (STEPS * BATCH, 3, 32, 32), dtype=torch.uint8)
    workload = Workload(
        model=torch.nn.Linear(3 * 32 * 32, 10),
        dataset=torch.utils.data.TensorDataset(pixels, torch.randint(10, (len(pixels),))),
        loss=lambda model, b: torch.nn.functional.cross_entropy(model(b[0].flatten(1) / 255), b[1]),
        optimizer=partial(torch.optim.Adam, lr=1e-3),
    )
    trainer = Trainer(workload, SETTINGS)
    loop = trainer._loop
    for batch in loop.batches(Pass(0, max_updates=5)):
        loop.step(batch)
    torch.cuda.CUDAGraph.replay = lambda self: None  # type: ignore[method-assign]

    def through_trainer() -> None:
        for batch in trainer.batches():
            trainer.step(batch)

    def while_timing() -> None:
        for batch in loop.batches(Pass(0)):
            loop.step(batch, keep_loss=False)

    plain = partial(plain_epoch, torch.cuda.CUDAGraph(), torch.arange(BATCH, device="cuda"))
    times = [[seconds(run) for run in (plain, through_trainer, while_timing)] for _ in range(15)]
    print(f"The plain loop's step takes {1e6 * median(row[0] for row in times):.1f} µs.")
    # Gathering a block of batches adds a few operators to one step in many, hence the 0.1.
    checks = [
        ("operators through Trainer", operators(through_trainer), 2.1),
        ("operators while timing", operators(while_timing), 1.1),
        ("Python calls through Trainer", python_calls(through_trainer), 12),
        ("host time through Trainer / plain loop", median(b / a for a, b, _ in times), 4),
        ("host time while timing / plain loop", median(c / a for a, _, c in times), 4),
    ]
    for name, value, most in checks:
        print(f"{name}: {value:.2f}; at most {most:g}: {'met' if value <= most else 'MISSED'}")
    sys.exit(any(value > most for _, value, most in checks))


if __name__ == "__main__":
    main()
