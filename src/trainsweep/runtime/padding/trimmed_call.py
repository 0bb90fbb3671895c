"""A model's call on a batch that is cut to its longest row, once that is seen to change nothing."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from trainsweep.errors import Unsupported
from trainsweep.runtime.batches import leaves, with_leaves
from trainsweep.runtime.padding.comparison import compare
from trainsweep.runtime.padding.masks import Cut, Mask, find_mask

_CALLS_TO_FIND_A_MASK = 16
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
            self._columns, draws = compare(self._own(model), inputs, cut, bool(self._run.dtypes))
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

    def _own(self, model: Any) -> Any:
        """The model that this rank can call by itself."""
        if self._run.ranks > 1 and not isinstance(model, torch.nn.parallel.DistributedDataParallel):
            raise Unsupported("Its ranks share one model, so one of them cannot compare two calls.")
        return model.module if self._run.ranks > 1 else model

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
