"""Compares the first updates that two settings make, from the same weights and the same samples."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from trainsweep.plan.settings import Settings
from trainsweep.runtime.batches import own_copy
from trainsweep.runtime.checks.dropout import without_dropout_calls, zero_dropout_rates
from trainsweep.runtime.checks.finding import CannotTell
from trainsweep.runtime.checks.rounding import (
    LAYOUT_OR_DTYPE,
    Trained,
    precision_of,
    require_alike,
)
from trainsweep.runtime.machine import has_batch_norm
from trainsweep.runtime.randomness import generator_states, torch_states
from trainsweep.training.checks.batches import MakeLoop
from trainsweep.training.graph import WARM_UP_UPDATES
from trainsweep.training.loading import seed_everything
from trainsweep.training.order import Pass
from trainsweep.training.preparation import has_lazy_modules
from trainsweep.training.reading import read_example
from trainsweep.training.workload import Workload

_SPLIT_SAMPLES, _MOST_BATCHES = 128, 8  # to try where the sides split a batch differently
_MOST_OVERFLOWS = 16  # fp16's loss scale halves from 2**16 until an update gets through
_UNUSED_FIELDS = (
    *("raw_dataset", "batch_transform", "sampler", "batch_sampler", "worker_init_fn"),
    *("steps_per_epoch", "scheduler"),
)
_REMEDIES = {  # by whether both sides split a batch alike
    True: LAYOUT_OR_DTYPE,
    False: "If the loss is a mean over something other than the samples, such as unmasked tokens,"
    " give the workload loss_weight. Otherwise look for state that each call of it changes.",
}


def compare_updates(
    build: Callable[[Settings], Workload], case: Settings, baseline: Settings, make: MakeLoop
) -> None:
    """Raise `Differs` unless the first updates agree, within what the precision explains."""
    size = int(case.batch_size) * case.accumulation_steps
    reference = build(baseline)
    same_parts = _split(case) == _split(baseline)
    if not same_parts and has_batch_norm([reference.model]):
        raise CannotTell("BatchNorm normalises each part of a split batch by itself")
    # In one batch, the parts may happen to weigh the same.
    batches = 1 if same_parts else min(max(_SPLIT_SAMPLES // size, 1), _MOST_BATCHES)
    count, samples = read_example(reference, reference.dataset, size * batches)
    if count < size or not isinstance(samples, list):
        raise CannotTell("the data set does not give one update's samples as a list")
    # The first update is never compiled, and a graph is replayed only after its warm-up.
    updates = WARM_UP_UPDATES + 1 if case.cuda_graph or baseline.cuda_graph else 2
    updates = max(updates, count // size)

    def train(workload: Workload, settings: Settings, error: float = 0.0) -> Trained:
        fixed = replace(
            workload,
            dataset=_Copies(samples, size),
            shuffle=False,
            **dict.fromkeys(_UNUSED_FIELDS),  # type: ignore[arg-type]
        )
        plain = replace(
            settings, num_workers=0, pin_memory=False, data_on="cpu", transform_on="cpu"
        )
        return _train(fixed, replace(plain, cudnn_benchmark=False), make, updates, error)

    wanted, found = train(reference, baseline), train(build(case), case)
    on_gpu = next(reference.model.parameters()).is_cuda
    precision = precision_of({case.amp, baseline.amp}, on_gpu=on_gpu)
    if not same_parts:  # the mean of the parts' losses is then not the batch's
        found = replace(found, losses=wanted.losses)

    def control(error: float) -> Trained:
        return train(build(baseline), baseline, error)

    if require_alike(found, wanted, control, precision, _REMEDIES[same_parts]) and wanted.is_random:
        raise CannotTell("its step draws random numbers, which hide any small difference")


@dataclass
class _Copies:
    """One update's samples, read once. A collate or a loss may change what it is given."""

    samples: list[Any]
    size: int
    update: int = 0

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> Any:
        return own_copy(self.samples[(self.update * self.size + index) % len(self.samples)])


def _train(
    workload: Workload, settings: Settings, make: MakeLoop, updates: int, error: float
) -> Trained:
    loop, losses = make(workload, settings), list[float]()
    seed_everything(1 if error else 0)
    if has_lazy_modules(workload.model):
        with torch.no_grad():
            workload.loss(workload.model, next(loop.batches(Pass(0))))
    weights = [p for p in workload.model.parameters() if p.requires_grad]
    with torch.no_grad():
        for weight in weights if error else ():
            weight.add_(weight * torch.randn_like(weight), alpha=error)
    start, before = _flat(weights), (generator_states(), torch_states())
    zero_dropout_rates(workload.model)
    with without_dropout_calls():
        for _ in range(updates + _MOST_OVERFLOWS):
            skipped, workload.dataset.update = loop.skipped_updates, len(losses)
            parts = [float(loop.step(batch)) for batch in loop.batches(Pass(0))]
            if loop.skipped_updates == skipped:
                losses.append(loop.group.mean(sum(parts) / len(parts)))
            if len(losses) == updates:
                is_random = (generator_states(), torch_states()) != before
                return Trained(losses, _flat(weights).sub_(start).numpy(), is_random)
    raise CannotTell("fp16 overflowed at every loss scale")


def _flat(weights: list[nn.Parameter]) -> Tensor:
    return torch.cat([weight.detach().to("cpu", torch.float32).reshape(-1) for weight in weights])


def _split(settings: Settings) -> tuple[Any, ...]:
    return settings.parallel, settings.devices, settings.accumulation_steps
