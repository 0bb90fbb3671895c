"""Stand-ins for what has no CPU kernel: cuDNN, fused attention, NCCL, Triton and nvJPEG."""

import ctypes
import functools
import os
import threading
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_operators = ctypes.CDLL(str(Path(os.environ["SIMCARD_BUILD"], "operators.so")))
_aten = torch.library.Library("aten", "IMPL")
_own = torch.library.Library("simcard", "DEF")
_dropout_states: dict[int, Tensor] = {}
_cudnn_switch = threading.Lock()


def patch_torch() -> None:
    _operators.simcard_reroute()
    for backend in ("flash", "mem_efficient", "cudnn"):
        getattr(torch.backends.cuda, f"enable_{backend}_sdp")(False)
    with warnings.catch_warnings(action="ignore"):
        _aten.impl("native_dropout", _dropout, "CUDA")
        _aten.impl("cudnn_batch_norm", _batch_norm, "CUDA")
        _aten.impl("cudnn_batch_norm_backward", _batch_norm_backward, "CUDA")
        _aten.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradCUDA")
        _aten.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradCUDA")
    torch._use_cudnn_rnn_flatten_weight = lambda: False
    # As in cuDNN's operator, the schema does not say that the state is written.
    _own.define("rnn_mask(Tensor values, float p, Tensor dropout_state) -> Tensor")
    _own.impl("rnn_mask", _rnn_mask, "CUDA")
    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        setattr(torch._VF, name, functools.partial(_rnn_in_turn, getattr(torch._VF, name)))
    torch._C._broadcast_coalesced = _broadcast
    torch.cuda.nccl.is_available = lambda tensors: False
    _use_gloo_for_nccl()
    _use_aot_eager_for_triton()


def patch_torchvision() -> None:
    _operators.simcard_reroute()
    torch.ops.image.decode_jpegs_cuda = _decode_jpegs
    _decode_jpegs.default = _decode_jpegs  # torch 2.11 looks up each overload as it compiles


def _dropout(values: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """The CPU kernel takes no generator, and would draw from the host's."""
    p = 0.0 if train is False else p
    kept = torch.empty_like(values, dtype=torch.bool).bernoulli_(1 - p)
    return (values * kept).mul_(1 / (1 - p) if p < 1 else 0), kept


def _batch_norm(values: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return *torch.native_batch_norm(values, *rest), values.new_empty(0, dtype=torch.uint8)


def _batch_norm_backward(values: Tensor, gradient: Tensor, *rest: Any) -> Any:
    *statistics, epsilon, _ = rest
    backward = torch.ops.aten.native_batch_norm_backward
    return backward(gradient, values, *statistics, True, epsilon, [True] * 3)


def _rnn_in_turn(*arguments: Any) -> Any:
    """cuDNN's switch is the whole process's, and DataParallel's threads could leave it off."""
    with _cudnn_switch:
        return _rnn(*arguments)


def _rnn(function: Callable[..., Any], values: Tensor, *rest: Any) -> Any:
    """Dropout between layers draws from a state of its own, as cuDNN's does."""
    packed = isinstance(rest[3], bool)
    sizes, (hidden, weights, biases, layers, p, train, *layout) = rest[:packed], rest[packed:]
    if not (values.is_cuda and train and p and torch.backends.cudnn.enabled):
        return _without_cudnn(function, values, *rest)
    card = values.get_device()
    if _operators.simcard_rnn_needs_seed(card) or card not in _dropout_states:
        seed = torch.empty((), dtype=torch.long, device=card).random_().item()
        _dropout_states[card] = torch.full((), float(seed % 1000), device=card)
    parts = [hidden] if isinstance(hidden, Tensor) else hidden
    ends, count = [], len(weights) // layers
    for layer in range(layers):
        if layer:
            values = values * torch.ops.simcard.rnn_mask(values.detach(), p, _dropout_states[card])
        start = [part.chunk(layers)[layer] for part in parts]
        own = start if parts is hidden else start[0], weights[layer * count :][:count]
        values, *end = _without_cudnn(function, values, *sizes, *own, biases, 1, 0, train, *layout)
        ends.append(end)
    return values, *map(torch.cat, zip(*ends, strict=True))


def _rnn_mask(values: Tensor, p: float, dropout_state: Tensor) -> Tensor:
    places = torch.arange(values.numel(), device=values.device).view(values.shape)
    noise = ((places + dropout_state.add_(0.37)).sin() * 10_000).frac().abs()
    return (noise >= p).to(values.dtype) / (1 - p)


def _without_cudnn(function: Callable[..., Any], *arguments: Any) -> Any:
    before = torch._C._get_cudnn_enabled()
    torch._C._set_cudnn_enabled(False)
    try:
        return function(*arguments)
    finally:
        torch._C._set_cudnn_enabled(before)


def _lstm_cell(
    inputs: Tensor, hidden: Tensor, cell: Tensor, *biases: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    gates = sum((bias for bias in biases if bias is not None), inputs + hidden)
    enter, forget, new, leave = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(
    inputs: Tensor, hidden: Tensor, state: Tensor, first: Any = None, second: Any = None
) -> tuple[Tensor, Tensor]:
    if first is not None:
        inputs, hidden = inputs + first, hidden + second
    (r1, z1, n1), (r2, z2, n2) = inputs.chunk(3, 1), hidden.chunk(3, 1)
    new = (n1 + (r1 + r2).sigmoid() * n2).tanh()
    return new + (z1 + z2).sigmoid() * (state - new), inputs


def _broadcast(tensors: Sequence[Tensor], cards: Sequence[int], _: int) -> list[list[Tensor]]:
    if any(tensor.get_device() != cards[0] for tensor in tensors):
        raise RuntimeError(f"All tensors must be on devices[0]: {cards[0]}")
    return [list(tensors), *([t.data.to(card, copy=True) for t in tensors] for card in cards[1:])]


def _use_gloo_for_nccl() -> None:
    start = torch.distributed.init_process_group

    @functools.wraps(start)
    def started(backend: str | None = None, *arguments: Any, **options: Any) -> None:
        options.pop("device_id", None)
        start("gloo" if backend in (None, "nccl") else backend, *arguments, **options)

    torch.distributed.init_process_group = started


def _use_aot_eager_for_triton() -> None:
    inductor = torch._TorchCompileInductorWrapper.__call__

    def compiled(self: Any, graph: Any, inputs: Sequence[Any], **options: Any) -> Any:
        if any(isinstance(value, Tensor) and value.is_cuda for value in inputs):
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        return inductor(self, graph, inputs, **options)

    torch._TorchCompileInductorWrapper.__call__ = compiled


def _decode_jpegs(files: Sequence[Tensor], mode: int, device: torch.device) -> list[Tensor]:
    if any(file.dtype != torch.uint8 or file.dim() != 1 or not len(file) for file in files):
        raise RuntimeError("Expected a non empty 1-dimensional torch.uint8 tensor")
    if mode not in (0, 1, 3):  # unchanged, grey and RGB
        raise RuntimeError("The provided mode is not supported for JPEG decoding on GPU")
    return [
        torch.ops.image.decode_jpeg(file, mode, False).contiguous().to(device) for file in files
    ]
