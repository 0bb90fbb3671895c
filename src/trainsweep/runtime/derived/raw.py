"""The raw data set: the user's own, with its transform cut short."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from trainsweep.runtime.batches import leaves, map_leaves
from trainsweep.runtime.derived.copies import with_transforms
from trainsweep.runtime.derived.operations import Place
from trainsweep.runtime.derived.refusal import refuse
from trainsweep.runtime.derived.steps import as_tensor

DOES_MORE = "the data set does more to the image after its transform"
RETURN_AS_IS = "Return the transform's result as it is"


def images_in(inputs: Any) -> list[Any]:
    """The images, masks and boxes among a transform's arguments."""
    return [
        leaf
        for leaf in leaves(inputs)
        if isinstance(leaf, Image.Image)
        or (isinstance(leaf, (Tensor, np.ndarray)) and leaf.ndim > 1)
    ]


@dataclass(frozen=True)
class Form:
    """What all raw samples must share."""

    image: str
    places: tuple[Place, ...]


class RawDataset(Dataset[Any]):
    """Gives each sample with its image as a tensor, after only the steps that are done once.

    `first_steps` holds those steps by the `id` of the transform that they stand in for. Each read
    is checked, since the few samples that a derivation looks at cannot speak for all.
    """

    def __init__(
        self, dataset: Any, first_steps: Mapping[int, Sequence[Any]], form: Form | None = None
    ) -> None:
        self.form = form
        self._results: list[tuple[Any, Tensor]] = []
        self.dataset = with_transforms(
            dataset,
            lambda t: _FirstSteps(first_steps[id(t)], self._results) if id(t) in first_steps else t,
        )

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return self.read(index)[0]

    def read(self, index: int) -> tuple[Any, Any]:
        """The sample, and its image as the next of torchvision's steps would get it."""
        self._results.clear()
        sample = self.dataset[index]
        if len(self._results) != 1:
            refuse(
                f"the transform runs {len(self._results)} times for sample {index}",
                "Apply one Compose once in each read",
            )
        image, pixels = self._results.pop()
        kind = f"PIL {image.mode}" if isinstance(image, Image.Image) else type(image).__name__
        size = " × ".join(map(str, pixels.shape))
        form = Form(f"{size} ({kind}, {pixels.dtype})", tuple(_places(sample, pixels)))
        self.form = self.form or form
        if not form.places or form.places != self.form.places or pixels._version:
            refuse(f"{DOES_MORE}, in sample {index}", RETURN_AS_IS)
        if form.image != self.form.image:
            refuse(
                f"the images are of unequal size or kind: sample {index} is {form.image}, and"
                f" another is {self.form.image}",
                "Make them alike before the first random step, as Resize((height, width)) does",
            )
        return sample, image


@dataclass(frozen=True)
class _FirstSteps:
    """Stands in for a transform, and notes each result."""

    steps: Sequence[Any]
    results: list[tuple[Any, Tensor]]

    def __call__(self, *inputs: Any) -> Any:
        found = images_in(inputs)
        if len(found) != 1:
            refuse(
                f"the transform is given {len(found)} images, masks or boxes at once",
                "Give it one image",
            )
        image = found[0]
        if isinstance(image, Tensor):  # a step may work in place, on the data set's own memory
            image = image.clone()
        for step in self.steps:
            image = step(image)
        pixels = as_tensor(image).detach().clone()  # new, so that any change shows in its version
        if pixels.dim() != 3:
            refuse(f"an image has {pixels.dim()} dimensions", "Shape it (channels, height, width)")
        self.results.append((image, pixels))
        given = inputs if len(inputs) > 1 else inputs[0]
        return map_leaves(given, lambda leaf: pixels if leaf is found[0] else leaf)


def _places(sample: Any, image: Tensor) -> Iterator[Place]:
    if sample is image:
        yield ()
    elif isinstance(sample, (Mapping, tuple, list)):
        for key, field in sample.items() if isinstance(sample, Mapping) else enumerate(sample):
            yield from ((key, *place) for place in _places(field, image))
