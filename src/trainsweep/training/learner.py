"""The work of one step, run eagerly: forward, backward and update."""

import contextlib
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from trainsweep.training.feeds import Source
from trainsweep.training.objective import Objective
from trainsweep.training.pacing import Pacer
from trainsweep.training.parallel import Replicated
from trainsweep.training.preparation import (
    captures_update,
    make_optimizer,
    needs_closure,
    require_sparse_support,
)
from trainsweep.training.run import WorkloadRun
from trainsweep.training.sanity_checks import check_first_loss, check_optimizer
from trainsweep.training.weighting import Weighting

_AS_IT_IS = contextlib.nullcontext()


def _called(module: nn.Module, *arguments: Any) -> Any:
    return module(*arguments)


class Learner:
    """Runs forward, backward and update. After the first step, its host work never varies.

    That is what lets a CUDA graph record it once and replay it.
    """

    def __init__(self, source: Source, replicas: list[int], pacer: Pacer, run: WorkloadRun) -> None:
        self.workload = workload = source.workload
        self.settings = settings = source.settings
        self.device = device = source.device
        self.batch_size = source.batch_size
        self.objective = Objective(workload, settings, device)
        self.optimizer = run.optimizer = make_optimizer(workload, settings, run)
        self.scaler = torch.amp.GradScaler(device.type) if settings.amp == "fp16" else None
        self.skipped = torch.zeros((), dtype=torch.int64, device=device)
        self.last_scale = torch.tensor(self.scaler.get_scale() if self.scaler else 1.0).to(device)
        self._one = torch.ones((), device=device)
        self._pacer = pacer
        self._parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        check_optimizer(workload, self._parameters)
        if settings.parallel == "ddp" and any(
            isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse and m.weight.requires_grad
            for m in workload.model.modules()
        ):  # the first backward pass would fail inside the reduction
            require_sparse_support(workload, settings, device)
        self._weighting = None
        if workload.loss_weight and (settings.accumulation_steps > 1 or source.group.size > 1):
            self._weighting = Weighting(source, workload.loss_weight)
        self._replicated = None
        if settings.parallel == "dp":
            weight = workload.loss_weight
            self._replicated = Replicated(self.objective, replicas, source.batch_size, weight)
        self._group, self._unreduced = source.group, False
        self._ranks: DistributedDataParallel | None = None
        if settings.parallel == "ddp":
            self._ranks = DistributedDataParallel(self.objective, gradient_as_bucket_view=True)
        self._run, self._whole = run, self._replicated or self._ranks or self.objective
        self._call = run.wrap(self._whole, _called)
        self._sizes_vary = source.sizes_vary
        self._first_step = True
        self.notes: list[str] = []
        # A graph that ends before the update must leave its gradients at addresses that stay put.
        self._keeps_gradients = settings.cuda_graph and (
            settings.accumulation_steps > 1 or not captures_update(settings)
        )
        self._closure_batches: list[tuple[Any, int]] | None = None
        if needs_closure(self.optimizer):
            self._closure_batches = []

    def run(self, batch: Any, count: int, *, update: bool, correction: float = 1.0) -> Tensor:
        """Train on one batch of `count` samples and then, if asked, update the weights."""
        if self.settings.transform_on == "device" and self.workload.batch_transform:
            batch = self.workload.batch_transform(batch)
        if self._closure_batches is not None:
            self._closure_batches.append((batch, count))
        # It must cover the forward pass too, or every batch would be reduced.
        self._unreduced = self._ranks is not None and not update
        with contextlib.ExitStack() as stack:
            if self._ranks and not update:
                stack.enter_context(self._ranks.no_sync())
            if count != self.batch_size and not self._sizes_vary:
                stack.enter_context(self.odd_batch())
            loss, _ = self._backward(batch, count)
        if update:
            self.update(correction)
        return loss

    @contextlib.contextmanager
    def odd_batch(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for each in self._run.turned_on:
                stack.enter_context(each.on_odd_batch(self._run) or _AS_IT_IS)
            yield

    def update(self, correction: float = 1.0) -> None:
        """Update the weights. `correction` scales a short update's gradient back to a mean."""
        if self._unreduced:  # the epoch ended before the update was full
            self._group.average([p.grad for p in self._parameters if p.grad is not None])
        if self._closure_batches is not None:
            self._update_by_closure(self._closure_batches, correction)
        else:
            self._finish_gradients(correction)
            if self.scaler is None:
                self.optimizer.step()
            else:
                self._scaled_step(self.scaler)
        self.optimizer.zero_grad(set_to_none=not self._keeps_gradients)

    def _backward(self, batch: Any, count: int) -> tuple[Tensor, Tensor]:
        """Add a batch's gradients. Returns its mean loss, and its term in the update's loss."""
        weighting, first = self._weighting, self._first_step
        if weighting is not None:  # before the loss, which may take the batch apart
            weighting.measure(batch, count)
        loss = self._forward(batch, count)
        if first:
            self._after_first_forward(loss)
        if weighting is not None:
            loss = weighting.own_part(loss)
        elif self._ranks is not None and (weight := self._group.weight(count)) != 1:
            loss = loss * weight
        term, steps = loss, self.settings.accumulation_steps
        if steps > 1:
            term = loss * (weighting.share() if weighting else count / (self.batch_size * steps))
        with weighting.empty_part_ignored(self._parameters) if weighting else _AS_IT_IS:
            (term if self.scaler is None else self.scaler.scale(term)).backward()
        if first and any(p.grad is not None and p.grad.is_sparse for p in self._parameters):
            require_sparse_support(self.workload, self.settings, self.device)
        return loss.detach(), term

    def _forward(self, batch: Any, count: int) -> Tensor:
        if self._replicated is not None:
            return cast(Tensor, self._call(self._whole, batch, count).sum())
        return cast(Tensor, self._call(self._whole, batch))

    def _after_first_forward(self, loss: Tensor) -> None:
        self.notes += check_first_loss(loss, self.workload, self._parameters)
        self._first_step = self.objective.checks_precision = False
        self._run.dtypes |= self.objective.dtypes

    def _finish_gradients(self, correction: float) -> float | Tensor:
        """Make the gradients a mean, and clip them. Returns the factor that made them a mean."""
        factor: float | Tensor = correction
        if self._weighting is not None and self.settings.accumulation_steps > 1:
            factor = self._weighting.correction()
        if isinstance(factor, Tensor) or factor != 1.0:
            for parameter in self._parameters:
                if parameter.grad is not None:
                    parameter.grad.mul_(factor)
        norm, value = self.workload.clip_grad_norm, self.workload.clip_grad_value
        if self.scaler is not None and (norm or value):
            self.scaler.unscale_(self.optimizer)
        if norm:
            torch.nn.utils.clip_grad_norm_(self._parameters, norm)
        if value:
            torch.nn.utils.clip_grad_value_(self._parameters, value)
        return factor

    def _scaled_step(self, scaler: torch.amp.GradScaler) -> None:
        if not self.settings.fused_optimizer:
            self._pacer.before_blocking_call()
        scaler.step(self.optimizer)
        scaler.update()
        # A fused step runs even when it changes nothing, so a skip shows only as a lower scale.
        scale = scaler.scale(self._one)
        self.skipped += scale < self.last_scale
        self.last_scale.copy_(scale)

    def _update_by_closure(self, batches: list[tuple[Any, int]], correction: float) -> None:
        def closure() -> Any:
            self.optimizer.zero_grad()
            if self._weighting is not None:
                self._weighting.restart()
            total = sum(self._backward(batch, count)[1].detach() for batch, count in batches)
            return total * self._finish_gradients(correction)

        self.optimizer.step(closure)
        batches.clear()
