"""What each stock torchvision transform becomes: a step done once, or operations on a batch.

Transforms are known by module and name, so torchvision is imported only once one has been met.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from trainsweep.runtime.derived import operations
from trainsweep.runtime.derived.operations import Operation
from trainsweep.runtime.derived.refusal import refuse

_FLIPS = {"RandomHorizontalFlip": -1, "RandomVerticalFlip": -2}
_RANDOM = {"RandomCrop", *_FLIPS}
_CONVERSIONS = {"ToTensor", "PILToTensor", "ToImage", "ToPureTensor", "ToDtype"}
_PIXELWISE = {*_CONVERSIONS, "ConvertImageDtype", "Normalize"}
_ONLY_ONCE = {"Resize", "Grayscale", "RGB", "ToPILImage", "LinearTransformation"}
_FIXED = {*_ONLY_ONCE, "CenterCrop", "Pad"}


def split_steps(transform: Any) -> tuple[list[Any], list[Any]]:
    """The steps to do once for each sample, and those to do for each batch.

    Conversion and normalisation are left to the batch where they can be, so that raw images stay
    bytes.
    """
    steps = list(_flattened(transform))
    cut, random = 0, None
    for number, step in enumerate(steps, start=1):
        name = _stock_name(step)
        if name in _RANDOM:
            random = random or name
        elif name in _FIXED and random is None:
            cut = number
        elif name in _ONLY_ONCE:
            refuse(f"{name} comes after {random}", "Move it before the first random step")
        elif name not in _FIXED | _PIXELWISE:
            refuse(_why_unknown(step), "Remove it")
    return steps[:cut], steps[cut:]


def batched(steps: Sequence[Any], example: Any) -> list[Operation]:
    """The operations that do these steps for a batch of images like `example`."""
    found: list[Operation] = []
    for step in steps:
        result = step(example)
        found += _operations(step, example, as_tensor(example), as_tensor(result))
        example = result
    if not isinstance(example, Tensor):
        refuse("the transforms do not end in a tensor", "Add ToTensor()")
    return found


def as_tensor(image: Any) -> Tensor:
    """The image's own values as a plain tensor, channels first."""
    if isinstance(image, (Image.Image, np.ndarray)):
        return torch.from_numpy(np.atleast_3d(np.asarray(image)).transpose(2, 0, 1).copy())
    plain: Tensor = image.as_subclass(Tensor)
    return plain


def _flattened(transform: Any) -> Iterator[Any]:
    if type(transform) is nn.Sequential or _stock_name(transform) == "Compose":
        for step in transform if type(transform) is nn.Sequential else transform.transforms:
            yield from _flattened(step)
    elif type(transform) is not nn.Identity:
        yield transform


def is_stock(kind: type) -> bool:
    return kind.__module__.startswith("torchvision.transforms")


def _stock_name(step: Any) -> str | None:
    return type(step).__name__ if is_stock(type(step)) else None


def _is_v2(step: Any) -> bool:
    return ".v2" in type(step).__module__


def _why_unknown(step: Any) -> str:
    name = getattr(step, "__name__", type(step).__name__)
    if _stock_name(step):
        return "a Lambda may do anything" if name == "Lambda" else f"{name} has no batched form"
    if parent := next(filter(is_stock, type(step).__mro__[1:]), None):
        return f"{name} is a subclass of {parent.__name__}, and may do anything"
    return f"{name} is not a stock transform, and may do anything"


def _operations(step: Any, example: Any, before: Tensor, after: Tensor) -> Iterator[Operation]:
    name = type(step).__name__
    if name in _FLIPS:
        yield partial(operations.random_flip, dim=_FLIPS[name], chance=step.p)
    elif name == "RandomCrop":
        yield from _padding(step, example, _crop_paddings(step, *before.shape[1:]))
        yield partial(operations.random_crop, height=after.shape[1], width=after.shape[2])
    elif name == "Pad":
        yield from _padding(step, example, [_four_sides(step.padding)])
    elif name == "CenterCrop":
        rows, columns = map(_middle, before.shape[1:], after.shape[1:])
        yield partial(operations.select, rows=rows, columns=columns)
    elif name == "Normalize":
        mean, std = (torch.as_tensor(v, dtype=after.dtype) for v in (step.mean, step.std))
        yield partial(operations.normalize, mean=mean.view(-1, 1, 1), std=std.view(-1, 1, 1))
    elif before.dtype != after.dtype:
        yield _conversion(step, before.dtype, after.dtype)


def _conversion(step: Any, before: torch.dtype, after: torch.dtype) -> Operation:
    from torchvision.transforms.v2.functional import to_dtype_image

    divides = type(step).__name__ == "ToTensor" or not _is_v2(step)  # v2 rounds in another way
    if divides and before == torch.uint8 and after.is_floating_point:
        return partial(operations.bytes_to_fractions, dtype=after)
    return partial(to_dtype_image, dtype=after, scale=getattr(step, "scale", True))


def _middle(size: int, kept: int) -> Tensor:
    if kept > size:
        refuse("CenterCrop pads after a random step", "Use Pad for that")
    return torch.arange(kept) + round((size - kept) / 2)


def _four_sides(padding: int | Sequence[int]) -> list[int]:
    """As (left, top, right, bottom)."""
    return (list(padding) * 4)[:4] if isinstance(padding, Sequence) else [padding] * 4


def _crop_paddings(step: Any, height: int, width: int) -> list[list[int]]:
    """The paddings that RandomCrop adds, in turn. v1 pads up to three times, and v2 once."""
    left, top, right, bottom = _four_sides(step.padding or 0)
    if _is_v2(step):  # it keeps them as (left, right, top, bottom)
        top, right = right, top
    across = max(step.size[1] - width - left - right, 0) * step.pad_if_needed
    down = max(step.size[0] - height - top - bottom, 0) * step.pad_if_needed
    if _is_v2(step):
        return [[left + across, top + down, right + across, bottom + down]]
    return [[left, top, right, bottom], [across, 0, across, 0], [0, down, 0, down]]


def _padding(step: Any, example: Any, paddings: list[list[int]]) -> Iterator[Operation]:
    from torchvision import transforms
    from torchvision.transforms import v2

    height, width = as_tensor(example).shape[1:]
    for sides in filter(any, paddings):
        if min(sides) < 0:
            refuse(f"{type(step).__name__} has a negative padding", "Use CenterCrop for that")
        if step.padding_mode == "constant":
            # What a fill means depends on the kind of image, so torchvision is asked.
            framed = (v2 if _is_v2(step) else transforms).Pad(1, step.fill)(example)
            fill = as_tensor(framed)[:, :1, :1].clone()
            yield partial(operations.pad_with_fill, sides=sides, fill=fill)
        else:
            rows = torch.from_numpy(np.pad(np.arange(height), sides[1::2], step.padding_mode))
            columns = torch.from_numpy(np.pad(np.arange(width), sides[::2], step.padding_mode))
            yield partial(operations.select, rows=rows, columns=columns)
            height, width = len(rows), len(columns)
