"""Batches of undecoded files, which decode, crop and flip themselves when moved to a device."""

import contextlib
import functools
import io
import warnings
from dataclasses import dataclass
from typing import Any

import torch
import torchvision
from PIL import Image
from torch import Tensor
from torch.utils.data import default_collate
from torchvision.transforms import RandomResizedCrop
from torchvision.transforms.functional import pil_to_tensor

from trainsweep.data.folders import open_rgb, reading_image
from trainsweep.errors import Unsupported

_TELLING_FAILURES = 8  # if so many files all fail, the fault is the decoder's


@dataclass(frozen=True)
class EncodedBatch:
    data: Tensor
    """All the files end to end: one tensor crosses from a worker much faster than hundreds."""
    sizes: list[int]
    names: list[str]
    plain_jpeg: list[bool]
    boxes: list[tuple[int, int, int, int]]
    """Each crop's top, left, height and width."""
    side: int

    def to(self, device: torch.device) -> Tensor:
        """The images as bytes, shaped (count, 3, side, side)."""
        if device.type != "cuda":
            return self._images(device)
        # On a stream of its own, this overlaps with the step that the card is still running.
        main, aside = torch.cuda.current_stream(device), _decoding_stream(device)
        # The decoder writes on yet another stream, into memory that the last batch may still read.
        finished = torch.cuda.Event(blocking=True)
        finished.record(aside)
        finished.synchronize()
        with torch.cuda.stream(aside):
            images = self._images(device)
        main.wait_stream(aside)
        images.record_stream(main)
        return images

    def _images(self, device: torch.device) -> Tensor:
        crops = [
            torch.nn.functional.interpolate(
                image[None, :, top : top + height, left : left + width].float(),
                (self.side, self.side),
                mode="bilinear",
                antialias=True,  # as PIL resizes
            )
            for image, (top, left, height, width) in zip(
                self._decoded(device), self.boxes, strict=True
            )
        ]
        images = torch.cat(crops).round_().to(torch.uint8, memory_format=torch.contiguous_format)
        flipped = torch.rand(len(images), 1, 1, 1, device=device) < 0.5
        return torch.where(flipped, images.flip(3), images)

    def _decoded(self, device: torch.device) -> list[Tensor]:
        files = torch.split(self.data, self.sizes)
        suited = [number for number, plain in enumerate(self.plain_jpeg) if plain]
        decoded: dict[int, Tensor] = {}
        try:
            decoded = dict(zip(suited, _decode([files[n] for n in suited], device), strict=True))
        except RuntimeError as error:  # one bad file fails them all
            if isinstance(error, torch.OutOfMemoryError):
                raise
            for number in suited:
                with contextlib.suppress(RuntimeError):
                    decoded[number] = _decode([files[number]], device)[0]
            if not decoded and len(suited) >= _TELLING_FAILURES:
                raise Unsupported(f"torchvision cannot decode JPEG on {device}: {error}") from error
        return [
            decoded[number]
            if number in decoded
            else pil_to_tensor(open_rgb(io.BytesIO(file.numpy().tobytes()), name)).to(device)
            for number, (file, name) in enumerate(zip(files, self.names, strict=True))
        ]


def collate_photos(samples: list[Any], side: int) -> Any:
    """For `EncodedPhotos` this reads only headers, and draws the crops. Others collate as usual."""
    if not isinstance(samples[0][0], bytes):
        return default_collate(samples)
    files, labels, names = zip(*samples, strict=True)
    plain_jpeg, boxes = [], []
    for file, name in zip(files, names, strict=True):
        with reading_image(name), Image.open(io.BytesIO(file)) as image:
            plain_jpeg.append(image.format == "JPEG" and image.mode in ("RGB", "L"))
            boxes.append(RandomResizedCrop.get_params(image, [0.08, 1.0], [3 / 4, 4 / 3]))
    data = torch.frombuffer(bytearray().join(files), dtype=torch.uint8)
    batch = EncodedBatch(data, [len(file) for file in files], list(names), plain_jpeg, boxes, side)
    return [batch, torch.tensor(labels)]


def _decode(files: list[Tensor], device: torch.device) -> list[Tensor]:
    if not hasattr(torchvision.io, "decode_jpeg"):
        raise Unsupported("This release of torchvision has no JPEG decoder. 0.29 has one.")
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return list(torchvision.io.decode_jpeg(files, "RGB", device)) if files else []


@functools.cache
def _decoding_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)
