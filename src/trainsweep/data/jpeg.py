"""Batches of undecoded files, which decode, crop and flip themselves when moved to a device."""

import contextlib
import functools
import importlib
import io
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import default_collate
from torchvision.transforms import RandomResizedCrop
from torchvision.transforms.functional import pil_to_tensor

from trainsweep.data.folders import open_rgb, reading_image
from trainsweep.errors import Unsupported

_FAILURES_TO_BLAME_DECODER = 8  # if this many files all fail, the files are not at fault
_NO_DECODER = (
    "The CPU decoded the JPEG files, and the GPU only cropped and flipped them: this torchvision"
    " has no decoder. Install torchcodec."
)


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

    def decode_on(self, device: torch.device, notes: set[str]) -> Tensor:
        """Like `to`, and notes a missing decoder. Feeds call it without waiting for the GPU."""
        if device.type == "cuda" and _decoder() is None:
            notes.add(_NO_DECODER)
        return self.to(device)

    def to(self, device: torch.device) -> Tensor:
        """Decode, crop and flip on `device`. Returns uint8, shaped (count, 3, side, side)."""
        if device.type != "cuda":
            return self._images(device)
        # On a stream of its own, this overlaps with the step that the GPU is still running.
        main, decoding = torch.cuda.current_stream(device), _decoding_stream(device)
        # The decoder writes on yet another stream, into memory that the last batch may still read.
        finished = torch.cuda.Event(blocking=True)
        finished.record(decoding)
        finished.synchronize()
        with torch.cuda.stream(decoding):
            images = self._images(device)
        main.wait_stream(decoding)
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
        jpegs = [number for number, plain in enumerate(self.plain_jpeg) if plain]
        jpegs = jpegs if _decoder() else []
        decoded: dict[int, Tensor] = {}
        try:
            decoded = dict(zip(jpegs, _decode([files[n] for n in jpegs], device), strict=True))
        except RuntimeError as error:  # one bad file fails them all
            if isinstance(error, torch.OutOfMemoryError):
                raise
            for number in jpegs:
                with contextlib.suppress(RuntimeError):
                    decoded[number] = _decode([files[number]], device)[0]
            if not decoded and len(jpegs) >= _FAILURES_TO_BLAME_DECODER:
                raise Unsupported(f"JPEG files cannot be decoded on {device}: {error}") from error
        return [
            decoded[number]
            if number in decoded
            else pil_to_tensor(open_rgb(io.BytesIO(file.numpy().tobytes()), name)).to(device)
            for number, (file, name) in enumerate(zip(files, self.names, strict=True))
        ]


def collate_photos(samples: list[Any], side: int) -> Any:
    """Collate `EncodedPhotos` undecoded, choosing each crop now. Others collate as usual."""
    if not isinstance(samples[0][0], bytes):
        return default_collate(samples)
    _, labels, names = zip(*samples, strict=True)
    files, plain_jpeg, boxes = [], [], []
    for file, _, name in samples:
        with reading_image(name), Image.open(io.BytesIO(file)) as image:
            plain_jpeg.append(image.format == "JPEG" and image.mode in ("RGB", "L"))
            boxes.append(RandomResizedCrop.get_params(image, [0.08, 1.0], [3 / 4, 4 / 3]))
            files.append(_without_exif(file, image))
    data = torch.frombuffer(bytearray().join(files), dtype=torch.uint8)
    batch = EncodedBatch(data, [len(file) for file in files], list(names), plain_jpeg, boxes, side)
    return [batch, torch.tensor(labels)]


def _without_exif(file: bytes, image: Image.Image) -> bytes:
    """Strip EXIF data: TorchCodec would rotate the image by it, and the baseline's PIL does not."""
    for marker, content in getattr(image, "applist", ()):
        if marker == "APP1":
            file = file.replace(b"\xff\xe1" + (len(content) + 2).to_bytes(2) + content, b"", 1)
    return file


def _decoder() -> Callable[..., Any] | None:
    """Find `decode_jpeg`: torchvision's, which is deprecated, or else TorchCodec's."""
    for module in ("torchvision.io", "torchcodec.decoders"):
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.suppress(ImportError, AttributeError, OSError, RuntimeError),
        ):
            return importlib.import_module(module).decode_jpeg  # type: ignore[no-any-return]
    return None


def _decode(files: list[Tensor], device: torch.device) -> list[Tensor]:
    decode = _decoder()
    with warnings.catch_warnings(action="ignore"):
        return list(decode(files, mode="RGB", device=device)) if decode and files else []


@functools.cache
def _decoding_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)
