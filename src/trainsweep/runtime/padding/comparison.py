"""Whether a model gives the same for a batch without its padding. The trial leaves no trace."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from trainsweep.errors import Unsupported
from trainsweep.runtime.batches import leaves, map_leaves, tensors
from trainsweep.runtime.checks.dropout import without_dropout_calls, zero_dropout_rates
from trainsweep.runtime.checks.results import are_alike
from trainsweep.runtime.model_state import ModelState, keep_for_undo
from trainsweep.runtime.padding.cut import Cut
from trainsweep.runtime.padding.picks import Picks
from trainsweep.runtime.randomness import (
    drawn_from,
    generator_states,
    generators_kept,
    torch_states,
)

_LOOKS = "The model looks at the padding: without it, {} would change."
_RANDOM = "The model draws random numbers beside its dropout, so two calls cannot be compared."
_DROPOUT = "its dropout would draw other numbers for a shorter batch"
_ON_THE_HOST = "the model draws random numbers, which may choose a way that uses the padding"
_BRANCHES = "the model's code branches on a tensor's value, and may then use the padding"


def compare(
    model: Any, inputs: Any, cut: Cut, is_half: bool
) -> tuple[list[int | None], str | None]:
    """Raises `Unsupported` unless results and gradients agree.

    Returns the dimension, from the end, in which each leaf of the result has the input's columns,
    and why other batches could differ all the same, as a clause.
    """
    if any(map(torch.nn.parameter.is_lazy, model.parameters())):
        raise Unsupported("The model makes its weights in its first call.")
    first = ModelState(model)
    try:
        draws, draws_on_host = _call(model, cut.of(inputs))[2:]
        settled = ModelState(model)  # a first call may fill in an attribute
        with _without_dropout(model):
            with Picks() as picks:
                whole, buffers, *_ = _call(model, inputs)
            with Picks() as short_picks:
                short, short_buffers, is_random, _ = _call(model, cut.of(inputs))
            if name := picks.among_padding(short_picks):
                raise Unsupported(
                    f"The model's {name} picks among a row's columns, with its padding."
                )
            weights = [own for own in model.parameters() if own.requires_grad]
            columns = [_columns_of(a, b, cut) for a, b in zip(whole, short)]
            width = cut.end - cut.start
            kept = [own.narrow(n, cut.start, width) if n else own for own, n in zip(whole, columns)]
            found, wanted = (_gradient(tensors(side), weights) for side in (short, kept))
        if settled.changed():
            raise Unsupported(
                "Each call changes the model's attributes, or a variable of its code or its hooks,"
                " so it cannot be tried."
            )
        if not are_alike(short, kept, is_half=is_half):
            raise Unsupported(_RANDOM if is_random else _LOOKS.format("its results"))
        if not are_alike(short_buffers, buffers, is_half=is_half):
            raise Unsupported(_LOOKS.format("its buffers"))
        if not are_alike(found, wanted, is_half=is_half):
            raise Unsupported(_LOOKS.format("its gradients"))
    except Unsupported:
        raise
    except Exception as error:
        raise Unsupported(fails(error)) from None
    finally:
        first.undo()
    doubts = {_DROPOUT: draws, _ON_THE_HOST: draws_on_host, _BRANCHES: picks.branches}
    return columns, next((doubt for doubt, holds in doubts.items() if holds), None)


def fails(error: Exception) -> str:
    cause = str(error).partition("\n")[0][:200]
    return f"The model fails on a shorter batch: {cause}"


def _call(model: Any, inputs: Any) -> tuple[list[Any], list[Tensor], bool, bool]:
    """The leaves of its result, its buffers after that, and whether torch drew, and the host."""
    arguments, options = map_leaves(inputs, lambda own: own.clone() if type(own) is Tensor else own)
    with undone(model):
        before, on_host = torch_states(), generator_states()
        result = leaves(model._call_impl(*arguments, **options))
        buffers = [own.clone() for own in model.buffers()]
        return result, buffers, torch_states() != before, bool(drawn_from(on_host))


def _columns_of(whole: Any, short: Any, cut: Cut) -> int | None:
    if not isinstance(whole, Tensor):
        if whole is None or (isinstance(whole, (int, float, str)) and whole == short):
            return None
        if "Cache" in type(whole).__name__:  # of keys and values, which only generation reads
            return None
        raise Unsupported(
            f"The model returns a {type(whole).__name__}, which may hold the padding."
        )
    other = [n for n, (a, b) in enumerate(zip(whole.shape, short.shape)) if a != b]
    if other and (len(other) > 1 or whole.shape[other[0]] != cut.width):
        raise Unsupported("Without the padding, the model's results would have another shape.")
    return other[0] - whole.dim() if other else None


def _gradient(results: list[Tensor], weights: list[Tensor]) -> Tensor:
    """That of one random sum of the results. It shows what a weight of zero hides in them."""
    results, draw = [own for own in results if own.requires_grad], torch.Generator().manual_seed(0)
    if not (results and weights):
        return torch.zeros(0)
    factors = [
        torch.randn(own.shape[-1:], generator=draw).to(own).expand(own.shape) for own in results
    ]
    found = torch.autograd.grad(results, weights, factors, allow_unused=True)
    flat = (own.to_dense().flatten() for own in found if own is not None)
    return torch.cat([own[:: len(own) // 2**16 + 1].float() for own in flat])


@contextlib.contextmanager
def undone(model: Any) -> Iterator[None]:
    undo: Callable[[], None] = keep_for_undo(model)
    with generators_kept(torch.device("cpu")):
        try:
            yield
        finally:
            undo()


@contextlib.contextmanager
def _without_dropout(model: Any) -> Iterator[None]:
    rates = zero_dropout_rates(model)
    try:
        with without_dropout_calls():
            yield
    finally:
        for module, name, rate in rates:
            setattr(module, name, rate)
