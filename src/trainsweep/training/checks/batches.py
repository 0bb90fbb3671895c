"""Compares the batches that two settings deliver for the same samples.

The samples are read several times in each of two epochs, by different workers. That shows which
fields are random, how much they vary, and whether workers or epochs repeat their draws.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainsweep.plan.settings import Settings
from trainsweep.training.batches import digest, is_text, leaves
from trainsweep.training.checks.finding import CannotTell, Differs
from trainsweep.training.loop import Loop
from trainsweep.training.order import Pass
from trainsweep.training.randomness import drawn_from, generator_states
from trainsweep.training.reading import fetch
from trainsweep.training.sampling import Sampling
from trainsweep.training.workload import Workload

EPOCHS = 2
_LARGEST_BATCH = 32
_MOST_VALUES = 4096  # of one field of one sample
_ROUNDING = 0.01  # of a field's spread, as between PIL's arithmetic and torch's
SURE = 6.0  # standard errors
_CLEARLY_RANDOM = 0.8  # the share of equal pairs of reads, below which draws plainly differ
REPEATED_DRAWS = (
    "Draw from torch's, NumPy's or Python's global generator, which each worker seeds anew, or"
    " seed the data set's own in worker_init_fn."
)
_MATCH_TRANSFORMS = "Make batch_transform do to raw_dataset what the data set's transform does."
MakeLoop = Callable[[Workload, Settings], Loop]


@dataclass(frozen=True)
class Field:
    """One leaf of every batch that was read."""

    values: Tensor
    """Shaped (epoch, read, sample, value)."""
    shape: tuple[int, ...]
    is_exact: bool


def delivered(loop: Loop, batch: Any) -> list[Any]:
    """The leaves of a batch as the loss gets it."""
    transform = loop.source.workload.batch_transform
    return leaves(
        transform(batch) if loop.settings.transform_on == "device" and transform else batch
    )


def as_rows(leaf: Any, count: int) -> Tensor:
    """A leaf as numbers on the host, with a row for each sample if it has them."""
    if not isinstance(leaf, Tensor):
        items = leaf if is_text(leaf) else [leaf]
        return torch.tensor([[int(digest(item)[:12], 16)] for item in items], dtype=torch.float64)
    dense = leaf.detach().to_dense()
    rows = dense.reshape(count if dense.dim() and len(dense) == count else 1, -1)
    if rows.shape[1] > _MOST_VALUES:
        chosen = np.random.default_rng(0).choice(rows.shape[1], _MOST_VALUES, replace=False)
        rows = rows[:, torch.from_numpy(chosen).to(rows.device)]
    return rows.cpu().double().nan_to_num(0.0, 1e30, -1e30).clone()


def compare_batches(
    case: tuple[Workload, Settings],
    baseline: tuple[Workload, Settings],
    make: MakeLoop,
    samples: int,
) -> None:
    """Raise `Differs` unless the case delivers what the baseline does, for about `samples`."""
    workload, settings = baseline
    groups = _groups(workload, min(int(settings.batch_size), _LARGEST_BATCH), samples)
    # The case goes first, since a read here could open files that its workers would inherit.
    found, wanted = _read(*case, groups, make), _read(*baseline, groups, make)
    before = generator_states()
    if not workload.worker_init_fn:
        fetch(workload.dataset, groups[0][:1])
    remedy = remedy_for(case[1], settings)
    if [field.shape for field in found] != [field.shape for field in wanted]:
        shapes = [[field.shape for field in side] for side in (found, wanted)]
        raise Differs(f"Its samples have the shapes {shapes[0]}, not {shapes[1]}. {remedy}")
    for number, (ours, theirs) in enumerate(zip(found, wanted, strict=True)):
        _compare(f"field {number} of its batches", ours, theirs, bool(drawn_from(before)), remedy)


def remedy_for(case: Settings, baseline: Settings) -> str:
    if case.transform_on != baseline.transform_on:
        return _MATCH_TRANSFORMS
    if case.data_on != baseline.data_on:
        return 'The data set changes between reads, so keep data_on = "cpu".'
    return (
        "Workers each get a copy of the data set, but share the files that it has opened. Open"
        " them on first use in each worker, or in worker_init_fn."
    )


def moments(found: Tensor, wanted: Tensor) -> str:
    mean, spread = (f"{float(found.mean()):.3g}", f"{float(found.std(correction=0)):.3g}")
    return (
        f"mean {mean} and spread {spread}, against the baseline's {float(wanted.mean()):.3g} and"
        f" {float(wanted.std(correction=0)):.3g}"
    )


def _groups(workload: Workload, batch_size: int, samples: int) -> list[list[Any]]:
    """Batches of keys, all of one size."""
    if workload.has_sampler:
        draw = Sampling(workload, batch_size, 0, torch.device("cpu")).draw()
        keys = draw.keys[: draw.counts[0] if draw.counts else samples].tolist()
    else:
        size = len(workload.dataset)
        keys = np.random.default_rng(0).choice(size, min(samples, size), replace=False).tolist()
    size = min(batch_size, len(keys))
    return [keys[start : start + size] for start in range(0, len(keys) - size + 1, size)]


def _read(
    workload: Workload, settings: Settings, groups: list[list[Any]], make: MakeLoop
) -> list[Field]:
    size, reads = len(groups[0]), min(max(settings.num_workers, 2), 4)
    keys = [key for group in groups for _ in range(reads) for key in group]
    workload = replace(workload, sampler=keys, batch_sampler=None, steps_per_epoch=None)
    loop = make(workload, replace(settings, batch_size=size))
    batches, shapes, exact = [], set[tuple[Any, ...]](), []
    for epoch in range(EPOCHS):
        for number, batch in enumerate(loop.batches(Pass(epoch))):
            found = delivered(loop, batch)
            exact = [
                not isinstance(x, Tensor) or x.dtype in (torch.int32, torch.int64) for x in found
            ]
            shapes.add((number // reads, *(tuple(getattr(x, "shape", ())) for x in found)))
            batches.append([as_rows(leaf, size) for leaf in found])
    if len(shapes) > len(groups):
        raise CannotTell("the same samples come in other shapes each time that they are read")
    fields = []
    for number, rows in enumerate(zip(*batches, strict=True)):
        width = max(row.shape[1] for row in rows)  # a collate may pad each batch to its own
        padded = torch.stack([torch.nn.functional.pad(r, (0, width - r.shape[1])) for r in rows])
        values = padded.unflatten(0, (EPOCHS, len(groups), reads)).transpose(1, 2).flatten(2, 3)
        fields.append(Field(values, min(shapes)[number + 1], exact[number]))
    return fields


def _compare(name: str, case: Field, baseline: Field, draws: bool, remedy: str) -> None:
    found, wanted = case.values, baseline.values
    variance = max(float(wanted.var(correction=0)), 1e-8 * float(wanted.square().mean()), 1e-30)
    close = 0.0 if baseline.is_exact else _ROUNDING**2 * variance
    if _equal_share(wanted, "worker") == 1:  # not random, or by the epoch alone
        wrong = float(((found - wanted[:, :1]).square().mean(-1) > close).double().mean())
        if wrong <= (0.15 if draws else 0):  # a rare augmentation may have shown on one side only
            return
        if _equal_share(wanted, "epoch") == 1 and not (draws and wrong < 0.5):
            raise Differs(
                f"In {name}, {wrong:.0%} of the samples differ from the baseline's:"
                f" {moments(found, wanted)}. {remedy}"
            )
    for between in () if remedy == _MATCH_TRANSFORMS else ("worker", "epoch"):
        enough = wanted[0, 0].shape[0] >= 8
        if (
            enough
            and _equal_share(found, between) == 1
            and _equal_share(wanted, between) < _CLEARLY_RANDOM
        ):
            raise Differs(
                f"Each {between} repeats the same random draws in {name}. {REPEATED_DRAWS}"
            )
    ours, theirs = found.flatten(0, 1), wanted.flatten(0, 1)
    own, other = _mean_square_apart(ours), _mean_square_apart(theirs)
    across = torch.stack([(a - b).square().mean(-1) for a in ours for b in theirs]).mean(0)
    # Reads of one sample are as far from the other side's as from their own, if the means agree.
    if _surely_beyond(
        across - (own + other) / 2, max(_ROUNDING * variance, 0.05 * float(other.mean()))
    ):
        raise Differs(
            f"In {name}, samples have another distribution: {moments(found, wanted)}. {remedy}"
        )
    margin = max(0.2 * float(torch.maximum(own.mean(), other.mean())), _ROUNDING * variance)
    for word, gap in (("more", own - other), ("less", other - own)):
        if _surely_beyond(gap, margin):
            raise Differs(
                f"In {name}, a sample varies {word} between reads than in the baseline. {remedy}"
            )


def _equal_share(values: Tensor, between: str) -> float:
    """The share of samples that two workers, or two epochs, read exactly alike."""
    first, second = (values[0], values[1]) if between == "epoch" else (values[:, :1], values[:, 1:])
    return float((first == second).all(-1).double().mean())


def _mean_square_apart(reads: Tensor) -> Tensor:
    """For each sample, the mean squared distance between two of its reads."""
    pairs = itertools.combinations(reads, 2)
    return torch.stack([(a - b).square().mean(-1) for a, b in pairs]).mean(0)


def _surely_beyond(gaps: Tensor, margin: float) -> bool:
    """Whether the samples' mean gap is over the margin, and far over its own noise."""
    if len(gaps) < 4:
        return False
    return float(gaps.mean()) > max(margin, SURE * float(gaps.std()) / math.sqrt(len(gaps)))
