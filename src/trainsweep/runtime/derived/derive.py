"""Splits a data set into a raw data set and a function that transforms its batches."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from trainsweep.errors import Unsupported
from trainsweep.runtime.batches import digest
from trainsweep.runtime.derived.copies import with_transforms
from trainsweep.runtime.derived.operations import BatchTransform
from trainsweep.runtime.derived.raw import DOES_MORE, RETURN_AS_IS, RawDataset, images_in
from trainsweep.runtime.derived.refusal import refuse
from trainsweep.runtime.derived.steps import batched, split_steps
from trainsweep.runtime.derived.verify import require_same
from trainsweep.runtime.randomness import drawn_from, generator_states, generators_kept

_PROBED_SAMPLES = 8
_CPU = torch.device("cpu")


def derive(dataset: Any, device: torch.device = _CPU) -> tuple[RawDataset, BatchTransform]:
    """The raw data set, and the transform for its batches as `default_collate` makes them.

    Both are checked on a few samples. The data set and the random number generators are left as
    they were. Raises `Unsupported`, with the cause and the remedy, where the result could differ.
    """
    if isinstance(dataset, IterableDataset):
        refuse("the data set is a stream", "Give a data set with indexes")
    with generators_kept(_CPU):
        indices = _probed_indices(dataset)
        try:
            raw, transform = _derive(dataset, indices)
        except Unsupported:
            raise
        except Exception as error:
            for index in indices:  # an error of the data set's own is no reason to skip
                dataset[index]
            refuse(
                f"a copy with another transform raises {type(error).__name__} ({error}), perhaps"
                f" because {DOES_MORE}",
                RETURN_AS_IS,
            )
    return raw, transform.to(device)


def _derive(dataset: Any, indices: list[int]) -> tuple[RawDataset, BatchTransform]:
    transforms = _image_transforms(dataset, indices)
    first_steps = {id(found): split_steps(found)[0] for found in transforms.values()}
    raw = RawDataset(dataset, first_steps)
    _require_fixed(raw, indices)
    transform = _batch_transform(raw, transforms)
    original = with_transforms(dataset, lambda own: own)
    for index in indices:
        require_same(original, raw, transform, index)
    # A copy that was never read, since a read may open files that workers must not share.
    return RawDataset(dataset, first_steps, raw.form), transform


def _probed_indices(dataset: Any) -> list[int]:
    """A few indices spread over the data set, and one in each part of a ConcatDataset."""
    spread = np.linspace(0, len(dataset) - 1, _PROBED_SAMPLES, dtype=int)
    return sorted({*spread.tolist(), *np.unique(_parts(dataset), return_index=True)[1].tolist()})


def _parts(dataset: Any) -> NDArray[np.int64]:
    """For each sample, the `id` of the data set that it comes from."""
    if type(dataset) is ConcatDataset:
        return np.concatenate([_parts(part) for part in dataset.datasets])
    if type(dataset) is Subset:
        return _parts(dataset.dataset)[np.asarray(dataset.indices, dtype=np.int64)]
    return np.full(len(dataset), id(dataset), dtype=np.int64)


def _image_transforms(dataset: Any, indices: list[int]) -> dict[int, Any]:
    """For each index, the transform that its image goes through last."""
    held: list[Any] = []
    called: list[Any] = []

    def call(transform: Any, *inputs: Any, **named: Any) -> Any:
        if images_in([inputs, named]):
            called.append(transform)
        return transform(*inputs, **named)

    def watch(transform: Any) -> Any:
        held.append(transform)
        return partial(call, transform)

    watched, found = with_transforms(dataset, watch), {}
    for index in indices:
        called.clear()
        if held:
            watched[index]
        if not called:
            refuse(
                f"{type(dataset).__name__} applies no transform that it holds to an image",
                "Keep a torchvision Compose in an attribute, and call it in __getitem__",
            )
        found[index] = called[-1]
    return found


def _require_fixed(raw: RawDataset, indices: list[int]) -> None:
    before = generator_states()
    first, second = (digest([raw[index] for index in indices]) for _ in range(2))
    if drawn_from(before) or first != second:
        refuse(
            "the data set is also random outside its last transform",
            "Put all random steps in one Compose",
        )


def _batch_transform(raw: RawDataset, transforms: dict[int, Any]) -> BatchTransform:
    """The one transform that does each of these samples' remaining steps."""
    first, *others = (batched(split_steps(t)[1], raw.read(i)[1]) for i, t in transforms.items())
    if any(repr(other) != repr(first) for other in others):
        refuse("the data set's parts have different transforms", "Give them the same ones")
    if not first:
        refuse("none is left to do for each batch", 'Set data_on = "device" alone')
    assert raw.form is not None
    return BatchTransform(first, raw.form.places)
