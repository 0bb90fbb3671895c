"""A model's call on a batch that is cut to its longest row, once that is seen to change nothing."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trainsweep.errors import Unsupported
from trainsweep.runtime.batches import digest, is_text, leaves, with_leaves
from trainsweep.runtime.deferred import deferred
from trainsweep.runtime.machine import is_capturing
from trainsweep.runtime.model_state import ModelState
from trainsweep.runtime.padding.comparison import compare, fails, undone
from trainsweep.runtime.padding.cut import Cut
from trainsweep.runtime.padding.masks import Mask, cut_of, find_masks, named_leaves

_CALLS_TO_FIND_A_MASK = 16
_LOSS_LOOKS = "The loss looks at the model's outputs for the padding."
_OUTSIDE = "the script's own code uses an output for each token, which includes the padding"
_TOO_LATE = "In one step, an output that was read after the update had filler for the padding."
_MOST_IN_A_ROW, _MOST_KINDS_OF_ROWS = 4, 16


class TrimmedCall:
    def __init__(self, call: Any, run: Any, setting: str) -> None:
        self._call, self._run, self._setting = call, run, setting
        self._masks: list[Mask] = []
        self._calls = self._next_check = self._in_a_row = 0
        self._checked: set[Any] = set()
        """The kinds of padding that were compared."""
        self._traits: set[Any] = set()
        """And the widths, by their power of two and whether they are odd, and the kinds of rows."""
        self._narrowest = math.inf
        """A model may read its first few columns, whatever they hold."""
        self._columns: list[int | None] = []
        """For each leaf of the result, the dimension in which it has the input's columns."""
        self._may_cut_at = 0
        """The step from which it may, since the first shows which outputs the script uses."""
        self._state: ModelState | None = None
        self._versions: list[int] = []
        self.is_checked = False

    def __call__(self, model: Any, /, *arguments: Any, **options: Any) -> Any:
        inputs, cut = (arguments, options), None
        if (
            torch.is_grad_enabled()
            and self._setting not in self._run.refusals
            and not is_capturing()
        ):
            self._calls += 1
            is_looking = not self._masks and self._calls <= _CALLS_TO_FIND_A_MASK
            masks = find_masks(model, inputs) if is_looking else self._masks
            if (cut := cut_of(masks, inputs)) and cut.share:
                self._masks = masks
        if not cut or not cut.share or not self._passes(model, inputs, cut):
            return self._call(model, *arguments, **options)
        is_cut = self._run.steps >= self._may_cut_at
        arguments, options = cut.of(inputs) if is_cut else inputs
        try:
            result = self._call(model, *arguments, **options)
        except Exception as error:  # some models take only certain widths
            if not is_cut or isinstance(error, torch.cuda.OutOfMemoryError):
                raise
            result = self._call(model, *inputs[0], **inputs[1])
            self._run.refusals.setdefault(self._setting, fails(error))
            return result
        self._versions = _versions(model)
        if not any(self._columns):
            return result
        steps = self._run.steps

        def used(number: int, output: Tensor, along: int, _: Any) -> Tensor:
            """Other code uses an output for each token. A real run then gives it the true one."""
            if self._run.allows(self._setting, _OUTSIDE):
                return self._whole(output, along, cut, is_cut)
            if not is_cut:
                return output
            if self._run.steps != steps:
                self._run.notes.append(_TOO_LATE)
                return self._whole(output, along, cut, is_cut)
            with undone(model), torch.enable_grad():
                return leaves(self._call(model, *inputs[0], **inputs[1]))[number]  # type: ignore[no-any-return]

        parts = enumerate(zip(leaves(result), self._columns))
        return with_leaves(
            result,
            (deferred(partial(used, n, own, along)) if along else own for n, (own, along) in parts),
        )

    def _passes(self, model: Any, inputs: Any, cut: Cut) -> bool:
        """Compare at first, for each new kind of input and, in a real run, after any change."""
        arguments = (_signature(name, own, cut) for name, own in named_leaves(model, inputs))
        kind = (cut.start > 0, model.training, *arguments)
        if self._state is not None and (
            self._state.changed() or self._versions != _versions(model)
        ):
            self._checked.clear()
        width = cut.end - cut.start
        traits = {(width.bit_length(), width % 2), *_kinds_of_rows(leaves(inputs), cut)}
        is_new = not traits <= self._traits or width < self._narrowest
        is_due = self._run.is_real and (self._calls >= self._next_check or is_new)
        self._in_a_row = 0 if kind in self._checked else self._in_a_row + 1
        if kind in self._checked and not is_due:
            return True
        self._traits |= traits
        self._narrowest = min(self._narrowest, width)
        try:
            if self._in_a_row > _MOST_IN_A_ROW:
                raise Unsupported(
                    "The model or its options change in each step, so each would need a comparison."
                )
            self._columns, doubt = compare(self._own(model), inputs, cut, bool(self._run.dtypes))
        except Unsupported as refusal:
            self._run.refusals.setdefault(self._setting, str(refusal))
            return False
        if doubt and not self._run.allows(self._setting, doubt):
            return False
        if any(self._columns) and not self.is_checked:
            self._may_cut_at = self._run.steps + 1
        self._state = ModelState(self._own(model)) if self._run.is_real else None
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
        along %= output.dim()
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

        if output.requires_grad:
            output.register_hook(look)
        return output


def _signature(name: str, leaf: Any, cut: Cut) -> Any:
    """The part of an argument that could change how the model treats the padding."""
    if along := cut.dimensions(leaf):
        return along, _filler(leaf, cut, along[-1])
    # Hugging Face's models only divide their loss by num_items_in_batch.
    if name == "num_items_in_batch" or is_text(leaf) or callable(leaf):
        return None
    has_rows = getattr(leaf, "shape", ())[:1] == (cut.rows,)
    is_float = isinstance(leaf, Tensor) and leaf.is_floating_point()
    if has_rows and (cut.rows > 1 or not is_float):  # such as labels, or a weight for each row
        return is_float and bool(leaf.any())
    return digest(leaf, 1)


def _kinds_of_rows(given: list[Any], cut: Cut) -> set[str]:
    """Small whole numbers, one for each row, such as a task's. Some task may use the padding."""
    return {
        f"{value} in {leaf}"
        for leaf, own in enumerate(given)
        if isinstance(own, Tensor) and own.shape == (cut.rows,) and not own.is_floating_point()
        for value in own.tolist()
        if abs(value) < _MOST_KINDS_OF_ROWS
    }


def _filler(tensor: Tensor, cut: Cut, along: int) -> float | None:
    """The one value that fills the columns which are cut, such as a label of -100."""
    low, high = torch.stack(torch.aminmax(cut.rest_of(tensor.detach(), along).float())).tolist()
    return low if low == high else None


def _versions(model: Any) -> list[int]:
    return [own._version for own in model.buffers()]
