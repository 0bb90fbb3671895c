"""Noticing the mistakes that let a ported script run, but not train as it did."""

import copy
import inspect
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer, lr_scheduler

from trainsweep.errors import InputError
from trainsweep.training.workload import Workload

_MOST_REHEARSED_UPDATES = 2000
_BY_UPDATE = lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR
_BY_EPOCH = lr_scheduler.StepLR, lr_scheduler.MultiStepLR, lr_scheduler.ExponentialLR


def check_optimizer(workload: Workload, optimized: list[Tensor]) -> None:
    """Refuse an optimizer that trains another model, or misses a parameter of the loss."""
    if set(optimized).isdisjoint(workload.model.parameters()):
        raise InputError(
            "optimizer holds none of the model's parameters, so the weights would never move."
            " Build it from those that it is given: lambda params, **options: Adam(params,"
            " **options)."
        )
    if isinstance(workload.loss, nn.Module):
        _require_trained(workload.loss.parameters(recurse=False), workload, optimized)


def check_first_loss(loss: Tensor, workload: Workload, optimized: list[Tensor]) -> list[str]:
    """Refuse a loss without gradients, or with a parameter of its own. Returns any warning."""
    if not loss.requires_grad:
        raise InputError(
            "loss does not depend on the model's parameters. Compute it from the model that"
            " it is given, without detach() or no_grad()."
        )
    # Other leaves are inputs that want a gradient, as for a gradient penalty.
    held = {id(value) for value in _values_held_by(workload.loss)}
    used, known = list(_leaves_behind(loss)), {*workload.model.parameters(), *optimized}
    _require_trained((leaf for leaf in used if id(leaf) in held), workload, optimized)
    # A whole module outside the model may well be meant to stay fixed, as a teacher is.
    if any(isinstance(leaf, nn.Parameter) and leaf not in known for leaf in used):
        return [
            "loss uses a module that is not in the model, so it is never trained. Put it in the"
            " model or, if it should stay fixed, save time with requires_grad_(False)."
        ]
    return []


def _require_trained(used: Iterable[Tensor], workload: Workload, optimized: list[Tensor]) -> None:
    known = {*workload.model.parameters(), *optimized}
    for parameter in used:
        if parameter.requires_grad and parameter not in known:
            raise InputError(
                f"loss uses a parameter of shape {tuple(parameter.shape)} that is not in the model,"
                " so it would never be trained. Put the parameter in the model, and use the model"
                " that loss is given. If it should stay fixed, call requires_grad_(False) on it."
            )


def _values_held_by(function: Any) -> list[Any]:
    """The attributes of a callable object, or the outer variables that a function names."""
    if not inspect.isfunction(function):
        return list(getattr(getattr(function, "__self__", function), "__dict__", {}).values())
    try:
        outer = inspect.getclosurevars(function)
    except ValueError:  # a variable that has no value yet
        return []
    return [*outer.nonlocals.values(), *outer.globals.values()]


def _leaves_behind(loss: Tensor) -> Iterator[Tensor]:
    pending: list[Any] = [loss.grad_fn]
    seen = set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [before for before, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable


def schedule_warning(scheduler: Any, optimizer: Optimizer, epoch_updates: int) -> str | None:
    """Warn of a schedule that seems to count epochs, since it runs its course within the first."""
    if isinstance(scheduler, _BY_UPDATE):
        return None
    # A schedule made for a single epoch still has half its rate halfway through.
    updates = epoch_updates if isinstance(scheduler, _BY_EPOCH) else epoch_updates // 2
    peak = 0.0
    for number, rate in enumerate(_rehearse(scheduler, optimizer, updates)):
        peak = max(peak, rate)
        if rate < 0.499 * peak:
            return (
                f"The scheduler steps after each update, so the learning rate falls from {peak:.3g}"
                f" to {rate:.3g} by update {number} of the first epoch. If it counts epochs, give"
                ' the workload scheduler_interval="epoch"; if not, scheduler_interval="update".'
            )
    return None


def _rehearse(scheduler: Any, optimizer: Optimizer, updates: int) -> list[float]:
    """The learning rates that a copy of the scheduler sets, as far as a copy can be run."""
    rates: list[float] = []
    try:
        stand_in = copy.copy(optimizer)
        stand_in.param_groups = [
            {**group, "lr": float(group["lr"])} for group in optimizer.param_groups
        ]
        rehearsed = copy.deepcopy(scheduler, {id(optimizer): stand_in})
        with warnings.catch_warnings(action="ignore"):
            for _ in range(min(updates, _MOST_REHEARSED_UPDATES) + 1):
                rates.append(max(float(group["lr"]) for group in stand_in.param_groups))
                rehearsed.step()
    except Exception:  # a scheduler is any object, and advice must not stop a training
        return rates
    return rates
