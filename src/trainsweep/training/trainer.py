"""The training loop, as users drive it."""

import itertools
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainsweep.plan.settings import DEFAULTS, Settings, to_flat
from trainsweep.plan.support import lacking
from trainsweep.training.group import hardware_of_ranks, rank_device
from trainsweep.training.loop import Loop
from trainsweep.training.order import Pass
from trainsweep.training.preparation import choose_device, find_device
from trainsweep.training.workload import Workload


class Trainer:
    """Trains a workload with given settings, by default its baseline as far as the machine has it.

    `device` defaults to the GPU, if there is one. `seed` sets the order of samples, and defaults to
    the seed last given to `torch.manual_seed`. A setting that cannot take effect raises
    `RuntimeError` with the cause, here or in the first few steps. The settings `tf32` and
    `cudnn_benchmark` are switches of the whole process. One that could change the training is left
    off, with a warning.
    """

    def __init__(
        self,
        workload: Workload,
        settings: Settings | None = None,
        *,
        device: str | torch.device | None = None,
        seed: int | None = None,
    ) -> None:
        if not isinstance(workload, Workload):
            raise TypeError("Trainer needs a Workload. Call the function: Trainer(workload()).")
        if settings is not None and settings.args:
            warnings.warn(
                "Trainer cannot apply settings.args to a workload that is already built. Build it"
                " with workload(**settings.args), and pass dataclasses.replace(settings, args={}).",
                stacklevel=2,
            )
        seed = torch.initial_seed() if seed is None else seed
        if settings is None:
            lacks = lacking(to_flat(workload.baseline), hardware_of_ranks(find_device(device)))
            settings = replace(workload.baseline, **{key: DEFAULTS[key] for key in lacks})
            for warning in lacks.values():
                warnings.warn(warning, stacklevel=2)
        if settings.parallel == "ddp" and ":" not in str(device):
            device = rank_device(device)
        self._loop = Loop(workload, settings, choose_device(device), seed, is_real=True)
        self._epochs = 0
        self._warned: set[str] = set()
        self._warn_of_notes()

    @property
    def model(self) -> nn.Module:
        """The workload's own module, with no wrapper."""
        return self._loop.source.workload.model

    @property
    def optimizer(self) -> Optimizer:
        return self._loop.learner.optimizer

    def batches(self) -> Iterator[Any]:
        """The next epoch's batches, on the device. Give each to `step` before taking the next."""
        self._warn_of_notes()
        self._epochs += 1
        at_its_end: Iterator[Any] = iter(self._warn_of_notes, None)
        return itertools.chain(self._loop.batches(Pass(self._epochs - 1)), at_its_end)

    def step(self, batch: Any) -> Tensor:
        """Train on one batch. Returns its mean loss, detached, without waiting for the device."""
        return self._loop.step(batch)

    def validate(self) -> float:
        """The workload's score on its validation set. Steps a scheduler that follows the score."""
        return self._loop.validate()

    def _warn_of_notes(self) -> None:
        for note in self._loop.notes():
            if note not in self._warned:
                self._warned.add(note)
                warnings.warn(note, stacklevel=3)
