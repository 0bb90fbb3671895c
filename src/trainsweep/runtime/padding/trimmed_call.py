"""A model's call on a batch that is cut to its longest row, once that is seen to change nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from trainsweep.errors import Unsupported
from trainsweep.runtime.batches import leaves, tensors, with_leaves
from trainsweep.runtime.checks.dropout import without_dropout_calls, zero_dropout_rates
from trainsweep.runtime.checks.results import are_alike
from trainsweep.runtime.model_state import ModelState, keep_for_undo
from trainsweep.runtime.padding.masks import Cut, Mask, find_mask
from trainsweep.runtime.randomness import generators_kept, torch_states

_CALLS_TO_FIND_A_MASK = 16
_LOOKS = "The model looks at the padding: without it, {} would change."
_LOSS_LOOKS = "The loss looks at the model's outputs for the padding."
_OUTSIDE = "the script's own loss gets the outputs for the padding, and could come to use them"
_DROPOUT = "its dropout would draw other numbers for a shorter batch"


class TrimmedCall:
    def __init__(self, call: Any, run: Any, setting: str) -> None:
        self._call, self._run, self._setting = call, run, setting
        self._mask: Mask | None = None
        self._calls = self._next_check = 0
        self._checked: set[Any] = set()
        """The kinds of padding that were compared."""
        self._columns: list[int | None] = []
        """For each leaf of the result, the dimension in which it has the input's columns."""
        self._may_cut_at = 0
        """The backward pass after which it may, since that shows what the loss uses."""
        self.is_checked = False

    def __call__(self, model: Any, /, *arguments: Any, **options: Any) -> Any:
        inputs, cut = (arguments, options), None
        is_plain = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if torch.is_grad_enabled() and self._setting not in self._run.refusals and not is_plain:
            self._calls += 1
            if self._mask is None and self._calls <= _CALLS_TO_FIND_A_MASK:
                mask = find_mask(model, arguments, options)
                self._mask = mask if mask and (cut := mask.cut_of(inputs)) and cut.share else None
            cut = self._mask.cut_of(inputs) if self._mask else None
        if not cut or not cut.share or not self._passes(model, inputs, cut):
            return self._call(model, *arguments, **options)
        is_cut = self._run.backwards >= self._may_cut_at
        arguments, options = cut.of(inputs) if is_cut else inputs
        result = self._call(model, *arguments, **options)
        if not any(self._columns):
            return result
        parts = zip(leaves(result), self._columns)
        return with_leaves(
            result, (self._whole(own, along, cut, is_cut) if along else own for own, along in parts)
        )

    def _passes(self, model: Any, inputs: Any, cut: Cut) -> bool:
        """Compare at first, for each new kind of padding and, in a real run, ever more rarely."""
        kind = (
            cut.start > 0,
            model.training,
            *(_filler(own, cut) for own in leaves(inputs) if cut.fits(own)),
        )
        if kind in self._checked and not (self._run.is_real and self._calls >= self._next_check):
            return True
        try:
            draws = self._compare(model, inputs, cut)
        except Unsupported as refusal:
            self._run.refusals.setdefault(self._setting, str(refusal))
            return False
        if draws and not self._run.allows(self._setting, _DROPOUT):
            return False
        if any(self._columns) and not self.is_checked:
            self._may_cut_at = self._run.backwards + 1
        self._checked.add(kind)
        self._next_check, self.is_checked = 16 * self._calls, True
        return True

    def _compare(self, model: Any, inputs: Any, cut: Cut) -> bool:
        """Raises `Unsupported` unless results and gradients agree. Returns whether it draws."""
        if self._run.ranks > 1 and not isinstance(model, torch.nn.parallel.DistributedDataParallel):
            raise Unsupported("Its ranks share one model, so one of them cannot compare two calls.")
        model = model.module if self._run.ranks > 1 else model
        weights = [own for own in model.parameters() if own.requires_grad]
        state, is_half = ModelState(model), bool(self._run.dtypes)

        def call(given: Any) -> Any:
            with _undone(model):
                return model._call_impl(*given[0], **given[1])

        try:
            with state.undone_if_changed(
                "The model's call changes its attributes, so it cannot be tried twice."
            ):
                with _undone(model):
                    before = torch_states()
                    model._call_impl(*(own := cut.of(inputs))[0], **own[1])
                    draws = torch_states() != before
                with _without_dropout(model):
                    whole, short = call(inputs), call(own)
                    self._columns = [
                        _columns_of(a, b, cut) for a, b in zip(leaves(whole), leaves(short))
                    ]
                    kept = [
                        a.narrow(n, cut.start, cut.end - cut.start) if n else a
                        for a, n in zip(leaves(whole), self._columns)
                    ]
                    if not are_alike(leaves(short), kept, is_half=is_half):
                        raise Unsupported(_LOOKS.format("its results"))
                    gradients = (_gradient(tensors(side), weights) for side in (short, kept))
                    if not are_alike(*gradients, is_half=is_half):
                        raise Unsupported(_LOOKS.format("its gradients"))
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            raise Unsupported(
                f"The model fails on a shorter batch: {str(error).splitlines()[:1]}"
            ) from None
        return draws

    def _whole(self, output: Tensor, along: int, cut: Cut, is_cut: bool) -> Tensor:
        """The output with all its columns. Its gradient shows whether the loss uses them."""
        if is_cut:
            edge, shape = output.detach().narrow(along, 0, 1), list(output.shape)
            counts = cut.start, cut.width - cut.end
            before, after = (edge.expand(*shape[:along], n, *shape[along + 1 :]) for n in counts)
            output = torch.cat([before, output, after], along)
        else:  # or it would get the gradient of the model's own loss too
            output = output.clone()

        def look(gradient: Tensor | None) -> None:
            if gradient is not None and cut.rest_of(gradient, along).any():
                self._run.refusals.setdefault(self._setting, _LOSS_LOOKS)
            elif gradient is not None:
                self._run.allows(self._setting, _OUTSIDE)

        if output.requires_grad:
            output.register_hook(look)
        return output


def _filler(tensor: Tensor, cut: Cut) -> float | None:
    """The one value that fills the columns which are cut, such as a label of -100."""
    low, high = torch.stack(torch.aminmax(cut.rest_of(tensor.detach()).float())).tolist()
    return low if low == high else None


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
    if other and (len(other) > 1 or not other[0] or whole.shape[other[0]] != cut.width):
        raise Unsupported(_LOOKS.format("the shape of its results"))
    if other and not whole.requires_grad:
        raise Unsupported(
            "It returns values for the padding, and nothing shows whether they are used."
        )
    return other[0] if other else None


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
def _undone(model: Any) -> Iterator[None]:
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
