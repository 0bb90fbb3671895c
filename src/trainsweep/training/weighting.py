"""Weighting the parts of an update by `loss_weight`, so that they add up to one mean."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor, distributed

from trainsweep.errors import InputError
from trainsweep.training.feeds import Source

_TINY = 1e-20


def weight_of(loss_weight: Callable[[Any], Any], batch: Any, device: torch.device) -> Tensor:
    """A batch's `loss_weight`, as a new scalar on the device."""
    weight = loss_weight(batch)
    if isinstance(weight, Real):
        return torch.full((), float(weight), device=device)
    if not isinstance(weight, Tensor) or weight.numel() != 1:
        kind = f"shape {tuple(weight.shape)}" if isinstance(weight, Tensor) else repr(weight)[:40]
        raise InputError(
            f"loss_weight returned {kind}. Return one number for the batch, as in"
            " (labels != -100).sum()."
        )
    return weight.detach().reshape(()).to(device, torch.float32, copy=True)


class Weighting:
    """Weights ranks and accumulated batches. It stays on the device, so a graph can capture it."""

    def __init__(self, source: Source, loss_weight: Callable[[Any], Any]) -> None:
        self._source, self._loss_weight = source, loss_weight
        self._total = torch.zeros((), device=source.device)
        self._usual: Tensor | None = None
        """An update's weight, guessed from the first batch, to keep gradients in fp16's range."""

    def measure(self, batch: Any, count: int) -> None:
        """Find this rank's weight, and the whole batch's."""
        source = self._source
        self._own = self._whole = weight_of(self._loss_weight, batch, source.device)
        self._ranks = 1 if len(source.group.shard(count)) == count else source.group.size
        if self._ranks > 1:
            self._whole = self._own.clone()
            distributed.all_reduce(self._whole)
        if self._usual is None:
            first = torch.where(self._whole > 0, self._whole, count)
            self._usual = first * source.settings.accumulation_steps

    def own_part(self, loss: Tensor) -> Tensor:
        """This rank's loss, scaled so that the mean over ranks is the batch's mean."""
        factor = self._own * self._ranks / self._whole.clamp(min=_TINY)
        return torch.where(self._own > 0, loss, 0) * factor

    def share(self) -> Tensor:
        """Count the batch in its update, and return the factor for its loss."""
        assert self._usual is not None
        self._total += self._whole
        return self._whole / self._usual

    def correction(self) -> Tensor:
        """End the update, and return the factor that makes its gradients a mean."""
        assert self._usual is not None
        factor = torch.where(self._total > 0, self._usual / self._total, 1)
        self.restart()
        return factor

    def restart(self) -> None:
        self._total.zero_()

    @contextlib.contextmanager
    def empty_part_ignored(self, parameters: Sequence[Tensor]) -> Iterator[None]:
        """Zero the block's gradients if this part has no weight: a mean over nothing is NaN."""
        counts = self._own > 0

        def masked(gradient: Tensor) -> Tensor:
            if not gradient.is_sparse:
                return torch.where(counts, gradient, 0)
            gradient = gradient.clone()
            gradient._values().masked_fill_(~counts, 0)
            return gradient

        with contextlib.ExitStack() as hooks:
            if counts.is_cuda or not counts:  # to ask a GPU would be to wait for it
                for parameter in parameters:
                    if parameter.requires_grad:
                        hooks.enter_context(parameter.register_hook(masked))
            yield
