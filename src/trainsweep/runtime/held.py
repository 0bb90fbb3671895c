"""The store of a data set that stays on the device, once it is known to stand in for its loader."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset, default_collate

from trainsweep.errors import OUT_OF_BUDGET, InputError, Unsupported
from trainsweep.runtime.batches import digest, own_copy, tensors, to_device, with_leaves
from trainsweep.runtime.columns import Ragged, bytes_in, stack_columns
from trainsweep.runtime.datasets import epoch_followers, fetch, is_stream
from trainsweep.runtime.keeping import DataGuard, Impure

CHUNK_SAMPLES = 1024
_PROBED_SAMPLES = 32
_FREE_MEMORY_SHARE = 0.8  # the model, its gradients and its activations need the rest


class Held:
    """One tensor for each field or, for a collate that may pad or draw, each sample on its own."""

    def __init__(
        self, dataset: Any, keys: Sequence[int], collate: Any, device: torch.device
    ) -> None:
        self._dataset, self._keys, self._collate, self._device = dataset, keys, collate, device
        self._rows = None if isinstance(keys, range) else {key: n for n, key in enumerate(keys)}
        self.template: Any = None
        self.columns: list[Any] = []
        self.samples: list[Any] = []
        self._reading_seconds = self.saved_seconds = 0.0
        """How much longer reading would have taken without an earlier trial's cache."""
        self.kept_seconds = 0.0
        """The same for later trials, thanks to this one's."""

    def __len__(self) -> int:
        return len(self.columns[0] if self.columns else self.samples)

    def fill(
        self,
        guard: DataGuard,
        free_bytes: int,
        *,
        remedy: Callable[[], str],
        keeps_effects: bool = False,
        chunks: Callable[[], Iterable[list[Any]]] | None = None,
        cache: str | None = None,
        deadline: float = math.inf,
    ) -> None:
        """Read the samples, or raise `Unsupported`. `remedy` gives that for a random data set."""
        if epoch_followers(self._dataset):
            raise Unsupported(
                'data_on = "device" reads the data set once, so its set_epoch would have no effect.'
                ' Move what changes into a sampler, or keep data_on = "cpu".'
            )
        places = np.linspace(0, len(self._keys) - 1, min(len(self._keys), _PROBED_SAMPLES))
        probed = [self._keys[int(place)] for place in places]

        def whole() -> None:
            name = self._probe(probed, free_bytes)
            file = Path(cache, f"held-{name}.pt") if cache else None
            if time.monotonic() + self._reading_seconds > deadline and not (file and file.exists()):
                raise Unsupported(
                    f"Reading the data set once would take {self._reading_seconds:.0f} s or more."
                    f" {OUT_OF_BUDGET}"
                )
            self._read_all(chunks or self._chunks, file)

        try:
            guard.read(lambda: self._read(probed[::4]), whole, keeps_effects=keeps_effects)
        except Impure as cause:
            raise Unsupported(
                f'data_on = "device" would freeze a random augmentation: the data set {cause}.'
                f" {remedy()}"
            ) from None

    def batch(self, keys: Sequence[int]) -> Any:
        rows = keys if self._rows is None else [self._rows[key] for key in keys]
        if not self.columns:
            return to_device(
                self._collated([own_copy(self.samples[n]) for n in rows]), self._device
            )
        index = on_device(np.array(rows, dtype=np.int64) % len(self), self._device)
        fields = (
            own.index_select(0, index)
            if isinstance(own, Tensor)
            else own.kind(own[n] for n in rows)
            for own in self.columns
        )
        return with_leaves(self.template, fields)

    def _collated(self, samples: list[Any]) -> Any:
        try:
            return self._collate(samples)
        except (RuntimeError, TypeError, ValueError) as error:
            if self._device.type == "cpu" or isinstance(error, torch.cuda.OutOfMemoryError):
                raise
            raise Unsupported(
                f"collate fails on samples that are on the GPU ({error}). Make it build its"
                ' tensors on the samples\' device, or keep data_on = "cpu".'
            ) from error

    def _probe(self, probed: list[int], free_bytes: int) -> str:
        """Check that samples repeat, stand alone, and fit. Returns a name for this data."""
        samples = self._read(probed)
        if not (first := list(map(digest, samples))):
            raise InputError("dataset is empty. It needs a sample or more.")
        began, again = time.monotonic(), self._read(probed)
        if len(self._keys) > CHUNK_SAMPLES and type(self._dataset) is not TensorDataset:
            self._reading_seconds = (time.monotonic() - began) * len(self._keys) / len(probed)
        if first != list(map(digest, again)):
            raise Impure("differs between two reads")
        if not is_stream(self._dataset) and getattr(self._dataset, "__getitems__", None):
            alone = [digest(self._read([key])[0]) for key in probed]
            if not first == alone == list(map(digest, self._read(probed[::-1])))[::-1]:
                _refuse_whole_batches()
        needed = len(self._keys) * bytes_in(samples) / len(samples)
        if needed > free_bytes * _FREE_MEMORY_SHARE:
            raise Unsupported(
                f"The data set does not fit on the device: it needs about {needed / 2**30:,.1f}"
                f" GiB, and {free_bytes / 2**30:,.1f} GiB are free, of which training needs a"
                ' share. Keep data_on = "cpu", or hold it as bytes with transform_on = "device".'
            )
        return digest([*first, len(self._keys)])

    def _read_all(self, chunks: Callable[[], Iterable[list[Any]]], file: Path | None) -> None:
        if self._collate is default_collate:
            with contextlib.suppress(Ragged):
                return self._stack(chunks, file)
        self.samples = [to_device(sample, self._device) for chunk in chunks() for sample in chunk]
        if self._device.type == "cuda" and not tensors(self.samples[:_PROBED_SAMPLES]):
            raise Unsupported(
                'data_on = "device" has nothing to move: the samples hold no tensors. Return'
                " tensors from the data set."
            )
        return None

    def _stack(self, chunks: Callable[[], Iterable[list[Any]]], file: Path | None) -> None:
        began = time.monotonic()
        if type(self._dataset) is TensorDataset and self._rows is None:
            self.columns = [own.to(self._device).contiguous() for own in self._dataset.tensors]
            self.template = [None] * len(self.columns)
        elif file and file.exists():
            self.template, self.columns, seconds = torch.load(
                file, self._device, weights_only=False
            )
            self.saved_seconds = seconds - (time.monotonic() - began)
        else:
            self.template, self.columns = stack_columns(chunks(), len(self._keys), self._device)
            if file and (seconds := time.monotonic() - began) > 1:
                with contextlib.suppress(Exception):  # a full disk costs only time
                    draft = file.with_suffix(f".{os.getpid()}")
                    torch.save((self.template, self.columns, seconds), draft)
                    draft.replace(file)
                    self.kept_seconds = seconds

    def _chunks(self) -> Iterator[list[Any]]:
        for begin in range(0, len(self._keys), CHUNK_SAMPLES):
            yield self._read(self._keys[begin : begin + CHUNK_SAMPLES])

    def _read(self, keys: Sequence[int]) -> list[Any]:
        """The samples with these keys or, of a stream, as many from its start."""
        if is_stream(self._dataset):
            return list(itertools.islice(self._dataset, len(keys)))
        samples = fetch(self._dataset, keys)
        if not isinstance(samples, list) or len(samples) != len(keys):
            _refuse_whole_batches()
        return samples


def on_device(indices: np.ndarray[Any, Any], device: torch.device) -> Tensor:
    """Copy whole numbers to the device without waiting for it."""
    if device.type == "cpu":
        return torch.from_numpy(indices)
    pinned = torch.empty(len(indices), dtype=torch.int64, pin_memory=True)
    pinned.numpy()[:] = indices  # torch's own copy would wake every OpenMP thread
    return pinned.to(device, non_blocking=True)


def _refuse_whole_batches() -> NoReturn:
    raise Unsupported(
        'data_on = "device" holds single samples, and the data set\'s __getitems__ makes each batch'
        " as a whole. Let it return a list of samples and do the rest in collate, or keep"
        ' data_on = "cpu".'
    )
