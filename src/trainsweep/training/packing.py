"""Batches laid out as one row of bytes each, so that a single copy loads a CUDA graph's inputs."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from trainsweep.runtime.batches import leaves_like

_ALIGNMENT_BYTES = 512  # as the allocator aligns tensors, which compiled kernels rely on


class Packing:
    """Packs batches that all have the shapes, types and strides of one example."""

    def __init__(self, example: Sequence[Tensor]) -> None:
        self._fields: list[tuple[int, Tensor]] = []
        self._row_bytes = 0
        for field in example:
            self._fields.append((self._row_bytes, torch.empty_like(field, device="meta")))
            self._row_bytes += -(-field.nbytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
        self._device = example[0].device
        self._version = 0
        self.latest: tuple[Tensor, ...] = (torch.empty(0),)
        """The row that the feed handed out last, then the tensors that lie in it."""

    def pack(self, columns: Sequence[Tensor]) -> Iterator[Sequence[Tensor]]:
        """Yields the batches' rows, then their views of each column. Columns hold whole batches."""
        count = len(columns[0]) // len(self._fields[0][1])
        rows = torch.empty(count, self._row_bytes, dtype=torch.uint8, device=self._device)
        yield rows.unbind()
        for column, (offset, like) in zip(columns, self._fields, strict=True):
            strides = self._row_bytes // like.itemsize, *like.stride()
            views = rows.view(like.dtype).as_strided(
                (count, *like.shape), strides, offset // like.itemsize
            )
            yield views.copy_(column.view(views.shape)).unbind()
        self._version = rows._version

    def new_row(self) -> tuple[Tensor, list[Tensor]]:
        """A row, and tensors in its memory that autograd and compile take for separate ones."""
        row = torch.zeros(self._row_bytes, dtype=torch.uint8, device=self._device)
        return row, [
            row.new_empty(0, dtype=like.dtype).set_(
                row.untyped_storage()[offset : offset + like.nbytes], 0, like.shape, like.stride()
            )
            for offset, like in self._fields
        ]

    def row_of(self, batch: Any, template: Any) -> Tensor | None:
        """The batch's row, if it is the latest one, unchanged, and has the template's keys."""
        row, *fields = self.latest
        kind = type(batch)
        items = batch if kind in (list, tuple) else (batch,)
        if kind is dict and type(template) is dict and batch.keys() == template.keys():
            items = list(map(batch.get, template))
        if len(items) != len(fields) or not all(map(operator.is_, items, fields)):
            items = leaves_like(template, batch) or ()
            if len(items) != len(fields) or not all(map(operator.is_, items, fields)):
                return None
        return row if fields and row._version == self._version else None
