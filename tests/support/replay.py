"""A CUDA graph's rules on a CPU, so that the logic around capture is tested everywhere.

A recording holds operators and the very tensors that they used. As with the real thing, recording
changes no tensor, and a replay runs none of the Python that issued the operators.
"""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def _tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


class _NoWaits(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default):
            raise RuntimeError("called a synchronizing CUDA operation")
        return func(*args, **(kwargs or {}))


class _Recording(_NoWaits):
    def __init__(self):
        super().__init__()
        self.calls, self.before = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        inputs = _tensors((args, kwargs))
        self.before += [(tensor, tensor.clone()) for tensor in inputs if 0 not in tensor.stride()]
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if func.namespace == "aten":
            self.calls.append((func, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, recorded in self.calls:
            for old, new in zip(_tensors(recorded), _tensors(func(*args, **kwargs)), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)


class EmulatedCapture:
    def __init__(self, device):
        pass

    aside = staticmethod(contextlib.nullcontext)
    waits_forbidden = staticmethod(_NoWaits)

    def record(self, work):
        with torch.random.fork_rng([]), _Recording() as recording:
            result = work()
        for tensor, values in reversed(recording.before):
            tensor.data.copy_(values)
        return recording.replay, result
