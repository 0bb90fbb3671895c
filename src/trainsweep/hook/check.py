"""The hook's part in checking a case against its baseline.

The script trains through its own loader, so that every run gets the same batches and their updates
can be compared. Beside that, the two sides' ways of feeding it read the same samples.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from trainsweep.errors import Unsupported
from trainsweep.hook import facts
from trainsweep.hook.applying import own_call
from trainsweep.hook.callback import Model
from trainsweep.hook.link import MOST_SKIPS, MOVED_FILE, STEPS_TO_KNOW
from trainsweep.hook.loaders import LoaderPass, LoaderRecord, first_tensor
from trainsweep.hook.observer import Observer
from trainsweep.hook.trials import TrialCallback
from trainsweep.runtime.batches import digest
from trainsweep.runtime.checks.dropout import without_dropout_calls, zero_dropout_rates
from trainsweep.runtime.checks.finding import CannotTell, Differs
from trainsweep.runtime.checks.loaders import LoaderComparison
from trainsweep.runtime.randomness import (
    torch_states,
)

UPDATES = 3
_KEPT_VALUES = 16_384  # of each weight


class CheckCallback(TrialCallback):
    compares_steps = True

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self._options = observer.config.options
        self._sides: list[dict[str, Any]] = self._options.get("feeds", [])
        """The case's settings of the data and the baseline's, if those are to be compared."""
        self._readers: dict[LoaderRecord, LoaderComparison] = {}
        self._started: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._inputs: list[str] = []
        self._draws = False
        self._skipped: list[int] = []
        """The backward passes whose update a GradScaler skipped."""
        if not self._options.get("keeps_dropout"):
            without_dropout_calls().__enter__()

    def before_pass(self, current: LoaderPass) -> None:
        super().before_pass(current)
        if self._sides and self.observer.feeding is None and torch.is_grad_enabled():
            self._readers[current.record] = LoaderComparison(
                current.loader, self._sides, self.run.room(), self._options["samples"]
            )

    def found_model(self, model: Model, module: Any) -> None:
        if not self._options.get("keeps_dropout"):
            zero_dropout_rates(module)
        known, generator = {id(weight) for weight, _ in self._started}, torch.Generator()
        for weight in module.parameters():
            if (
                weight.requires_grad
                and id(weight) not in known
                and not torch.nn.parameter.is_lazy(weight)
            ):
                if error := self._options.get("error"):
                    noise = torch.randn(weight.shape, generator=generator).to(weight)
                    weight.data.add_(weight.data * noise, alpha=error)
                self._started.append((weight, _some_of(weight)))
        super().found_model(model, module)
        run = model.call or own_call

        def call(own: Any, /, *arguments: Any, **options: Any) -> Any:
            if self.observer.captured is not None:  # nothing can be read from the GPU
                return run(own, *arguments, **options)
            if not self._inputs and torch.is_grad_enabled():
                self._inputs.append(digest(first_tensor((arguments, options))))
            before = torch_states()
            result = run(own, *arguments, **options)
            self._draws |= torch_states() != before
            return result

        model.call = call

    def after_skip(self) -> None:
        super().after_skip()
        self._skipped.append(self.observer.backwards)

    def after_step(self) -> None:
        super().after_step()
        seen = self.observer  # a second optimizer may still be skipped, with its weights unmoved
        if seen.steps >= (STEPS_TO_KNOW if self._sides else UPDATES) + (
            MOST_SKIPS if seen.skips else 0
        ):
            self.finish()

    def answer(self) -> dict[str, Any]:
        moved = [_some_of(weight) - start for weight, start in self._started]
        if facts.world_size() == 1 or torch.distributed.get_rank() == 0:
            np.save(self.link.folder / MOVED_FILE, torch.cat([torch.zeros(0), *moved]).numpy())
        start = digest([*self._inputs, *(start for _, start in self._started)])
        found = {
            "losses": facts.step_losses(self.observer),
            "start": start,
            "draws": self._draws,
            "skipped": self._skipped,
        }
        if self.run.unchecked:
            found["unchecked"] = self.run.unchecked
        feeding, inside = self.observer.feeding, self.observer.inside
        if not self._sides:
            return found
        self.observer.inside = True
        try:
            if feeding is None or feeding.record not in self._readers:
                raise CannotTell("its training loader was not known in time")
            self._readers[feeding.record].compare()
        except (Differs, CannotTell, Unsupported) as finding:
            return {**found, "differs" if isinstance(finding, Differs) else "doubt": str(finding)}
        finally:
            self.observer.inside = inside
        return found


def _some_of(weight: torch.Tensor) -> torch.Tensor:
    flat = weight.detach().reshape(-1)
    return flat[:: -(-len(flat) // _KEPT_VALUES) or 1].to("cpu", torch.float32, copy=True)
