"""Compares the first updates that two settings make, from the same weights and the same samples."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from trainsweep.plan.settings import Settings
from trainsweep.training.checks.batches import MakeLoop
from trainsweep.training.checks.finding import CannotTell, Differs
from trainsweep.training.graph import WARM_UP_UPDATES
from trainsweep.training.loading import seed_everything
from trainsweep.training.order import Pass
from trainsweep.training.preparation import has_lazy_modules
from trainsweep.training.randomness import generator_states
from trainsweep.training.reading import read_example
from trainsweep.training.workload import Workload

# By precision: the relative error of one operation, and how far apart the weights' movements and
# the losses may be without a closer look. Convolutions on a card use TF32 by default.
_PRECISIONS = {
    "fp32": (2**-20, 0.02, 0.01),
    "fp16": (2**-10, 0.1, 0.03),
    "bf16": (2**-8, 0.25, 0.1),
}
_CLOSER_LOOK = 3.0  # times what rounding alone does to the baseline
_SPLIT_SAMPLES, _MOST_BATCHES = 128, 8  # to try where the sides split a batch differently
_MOST_OVERFLOWS = 16  # fp16's loss scale halves from 2**16 until an update gets through
_UNUSED_FIELDS = (
    *("raw_dataset", "batch_transform", "sampler", "batch_sampler", "worker_init_fn"),
    *("steps_per_epoch", "scheduler"),
)
_REMEDIES = {  # by whether both sides split a batch alike
    True: "Look for code that depends on the dtype or the memory layout.",
    False: "If the loss is a mean over something other than the samples, such as unmasked tokens,"
    " give the workload loss_weight. Otherwise look for state that each call of it changes.",
}
_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout")


@dataclass(frozen=True)
class _Trained:
    losses: list[float]
    moved: Tensor
    """How far each weight moved."""
    is_random: bool

    def apart_from(self, other: "_Trained") -> tuple[float, float]:
        """The relative distance of the weights' movements, and that of the losses."""
        if self.moved.shape != other.moved.shape:
            raise Differs("It trains other parameters than the baseline. Build one model for both.")
        scale = sum(map(abs, other.losses)) / len(other.losses) or 1
        losses = max(abs(a - b) for a, b in zip(self.losses, other.losses, strict=True)) / scale
        weights = float((self.moved - other.moved).norm() / other.moved.norm().clamp(min=1e-30))
        return (weights, losses) if math.isfinite(weights + losses) else (math.inf, math.inf)


def compare_updates(
    build: Callable[[Settings], Workload], case: Settings, baseline: Settings, make: MakeLoop
) -> None:
    """Raise `Differs` unless the first updates agree, within what the precision explains."""
    size = int(case.batch_size) * case.accumulation_steps
    reference = build(baseline)
    same_parts = _split(case) == _split(baseline)
    norms = (m for m in reference.model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm))
    if not same_parts and any(norm.training for norm in norms):
        raise CannotTell("BatchNorm normalises each part of a split batch by itself")
    # In one batch, the parts may happen to weigh the same.
    batches = 1 if same_parts else min(max(_SPLIT_SAMPLES // size, 1), _MOST_BATCHES)
    count, samples = read_example(reference, reference.dataset, size * batches)
    if count < size or not isinstance(samples, list):
        raise CannotTell("the data set does not give one update's samples as a list")
    # The first update is never compiled, and a graph is replayed only after its warm-up.
    updates = WARM_UP_UPDATES + 1 if case.cuda_graph or baseline.cuda_graph else 2
    updates = max(updates, count // size)

    def train(workload: Workload, settings: Settings, error: float = 0.0) -> _Trained:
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
    precision = _precision(case, baseline, on_card=next(reference.model.parameters()).is_cuda)
    error, *limits = _PRECISIONS[precision]
    if not same_parts:  # the mean of the parts' losses is then not the batch's
        found = replace(found, losses=wanted.losses)
    apart = found.apart_from(wanted)
    if all(gap <= limit for gap, limit in zip(apart, limits, strict=True)):
        return
    # Some networks amplify rounding. How much shows if the baseline starts a rounding error away.
    control = train(build(baseline), baseline, error).apart_from(wanted)
    limits = [max(limit, _CLOSER_LOOK * own) for limit, own in zip(limits, control, strict=True)]
    if any(gap > limit for gap, limit in zip(apart, limits, strict=True)):
        losses = f" Its loss is up to {apart[1]:.0%} away." if apart[1] > limits[1] else ""
        raise Differs(
            f"After {updates} updates on the same samples, its weights have moved {apart[0]:.0%}"
            f" differently from the baseline's, where rounding explains {limits[0]:.0%}.{losses}"
            f" {_REMEDIES[same_parts]}"
        )
    if wanted.is_random:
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
        sample = self.samples[(self.update * self.size + index) % len(self.samples)]
        return tree_map(lambda x: x.clone() if isinstance(x, Tensor) else copy.deepcopy(x), sample)


def _train(
    workload: Workload, settings: Settings, make: MakeLoop, updates: int, error: float
) -> _Trained:
    loop, losses = make(workload, settings), list[float]()
    seed_everything(1 if error else 0)
    if has_lazy_modules(workload.model):
        with torch.no_grad():
            workload.loss(workload.model, next(loop.batches(Pass(0))))
    weights = [p for p in workload.model.parameters() if p.requires_grad]
    with torch.no_grad():
        for weight in weights if error else ():
            weight.add_(weight * torch.randn_like(weight), alpha=error)
    start, before = _flat(weights), _generators(loop.source.device)
    with _without_dropout(workload.model):
        for _ in range(updates + _MOST_OVERFLOWS):
            skipped, workload.dataset.update = loop.skipped_updates, len(losses)
            parts = [float(loop.step(batch)) for batch in loop.batches(Pass(0))]
            if loop.skipped_updates == skipped:
                losses.append(loop.group.mean(sum(parts) / len(parts)))
            if len(losses) == updates:
                is_random = _generators(loop.source.device) != before
                return _Trained(losses, _flat(weights).sub_(start), is_random)
    raise CannotTell("fp16 overflowed at every loss scale")


def _flat(weights: list[nn.Parameter]) -> Tensor:
    return torch.cat([weight.detach().to("cpu", torch.float32).reshape(-1) for weight in weights])


def _generators(device: torch.device) -> tuple[Any, ...]:
    on_card = torch.cuda.get_rng_state(device).tolist() if device.type == "cuda" else None
    return generator_states(), on_card


@contextlib.contextmanager
def _without_dropout(model: nn.Module) -> Iterator[None]:
    """Turn dropout off: its mask depends on the memory layout and on how a batch is split."""
    for module in model.modules():
        for name, value in vars(module).items():
            if "drop" in name and type(value) is float:  # as attention and RNNs keep their rate
                setattr(module, name, 0.0)
    with mock.patch.multiple(nn.functional, **dict.fromkeys(_DROPOUTS, _unchanged)):  # type: ignore[call-overload]
        yield


def _unchanged(input: Tensor, *_: Any, **__: Any) -> Tensor:
    return input


def _precision(case: Settings, baseline: Settings, on_card: bool) -> str:
    modes = {case.amp, baseline.amp}
    return "bf16" if "bf16" in modes else "fp16" if "fp16" in modes or on_card else "fp32"


def _split(settings: Settings) -> tuple[Any, ...]:
    return settings.parallel, settings.devices, settings.accumulation_steps
