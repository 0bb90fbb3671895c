"""Watching the operators of a step, for the state that it keeps from one update to the next."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from trainsweep.runtime.capture import sync_mode

# The schemas of batch norm and of cuDNN's RNNs do not say so.
_WRITTEN_WITHOUT_NOTICE = ("running_mean", "running_var", "dropout_state")


class StepTrace(TorchDispatchMode):
    """Records operators with their constants, and saves each older tensor before it is changed.

    The copies stay on the host: on the GPU they could be what makes a case run out of memory.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.updates: list[list[tuple[str, str]]] = []
        """For each update, the name and the host's numbers of each operator."""
        self.in_graph = False
        """Whether what runs now would be part of the graph."""
        self.changes_host_tensor = self.reads_replaced_tensor = False
        self.host_inputs: dict[int, Tensor] = {}
        """Older tensors on the host that the step reads."""
        self.dropout_states: set[torch.UntypedStorage] = set()
        """What cuDNN's RNNs draw from. PyTorch frees it when the generator is next seeded."""
        self._made_in = WeakIdKeyDictionary()
        self._from_the_gpu = WeakIdKeyDictionary()
        self._saved: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}

    def save(self, tensors: Iterable[Tensor]) -> None:
        for storage in (tensor.untyped_storage() for tensor in _dense(tensors)):
            if id(storage) not in self._saved and storage not in self._made_in:
                with sync_mode("default") if storage.is_cuda else contextlib.nullcontext():
                    values = storage.cpu() if storage.is_cuda else storage.clone()
                self._saved[id(storage)] = storage, values

    def restore(self) -> None:
        """Put the saved values back in place, since a graph holds their addresses."""
        for storage, values in self._saved.values():
            storage.copy_(values)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = dict(zip((a.name for a in func._schema.arguments), args))
        given |= kwargs or {}
        written = _dense(
            given.get(a.name)
            for a in func._schema.arguments
            if (a.alias_info and a.alias_info.is_write) or a.name in _WRITTEN_WITHOUT_NOTICE
        )
        self.save(written)
        self.dropout_states |= {t.untyped_storage() for t in _dense([given.get("dropout_state")])}
        inputs = _dense(given.values())
        if func is torch.ops.aten.lift_fresh.default:  # torch.tensor() makes its result unseen
            self._made_in[inputs[0].untyped_storage()] = len(self.updates)
        if self.in_graph:
            self._note(str(func), tree_leaves(given), written)
        result = func(*args, **(kwargs or {}))
        older = {id(tensor.untyped_storage()) for tensor in inputs}
        for storage in (tensor.untyped_storage() for tensor in _dense([result])):
            if id(storage) not in older:
                self._made_in[storage] = len(self.updates)
                if any(tensor.is_cuda for tensor in inputs):  # such as attention's random seed
                    self._from_the_gpu[storage] = True
        return result

    def _note(self, name: str, values: list[Any], written: list[Tensor]) -> None:
        numbers = [value for value in values if isinstance(value, (int, float, complex))]
        for tensor in _dense(values):
            storage = tensor.untyped_storage()
            made_in = self._made_in.get(storage)
            self.reads_replaced_tensor |= made_in not in (None, len(self.updates))
            if tensor.is_cpu and made_in is None:
                self.host_inputs[id(storage)] = tensor
                self.changes_host_tensor |= any(tensor is other for other in written)
            on_gpu = any(other.is_cuda for other in _dense(values)) if tensor.is_cpu else False
            if on_gpu and tensor.dim() == 0 and storage not in self._from_the_gpu:
                numbers.append(tensor.item())
        self.updates[-1].append((name, repr(numbers)))


def _dense(values: Iterable[Any]) -> list[Tensor]:
    found = tree_leaves(list(values))
    return [v for v in found if isinstance(v, Tensor) and v.layout is torch.strided and v.numel()]
