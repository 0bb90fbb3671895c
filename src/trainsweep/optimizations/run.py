"""One training as optimisations see it. A workload's loop and the hook each give it their facts."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from trainsweep.errors import Unsupported

EDIT_ONLY = "A real run will not apply"


class Run:
    is_script = False
    passes = 1
    """The forward passes in an update."""
    graph: Any = None
    pacer: Any = None
    """These two are parts of a workload's loop."""
    looks = False
    """Whether it looks for wasted work."""

    def __init__(self, kinds: Sequence[Any], wanted: Mapping[str, Any], *, is_real: bool) -> None:
        """`kinds` are the optimisations' classes. A run that `is_real` is no trial."""
        self.wanted, self.is_real = wanted, is_real
        self._all = [kind(wanted.get(kind.setting)) for kind in kinds]
        self.chosen = [each for each in self._all if each.setting in wanted]
        self.dtypes: set[Any] = set()
        """Those that the first forward passes computed in under autocast."""
        self.refusals: dict[str, str] = {}
        """For a setting that was left or turned off, a sentence that says why."""
        self.notes: list[str] = []

    @property
    def device(self) -> Any:
        raise NotImplementedError

    @property
    def on_gpu(self) -> bool:
        return bool(self.device.type == "cuda")

    @property
    def models(self) -> list[Any]:
        raise NotImplementedError

    @property
    def optimizers(self) -> list[Any]:
        raise NotImplementedError

    @property
    def ranks(self) -> int:
        """The processes that train."""
        raise NotImplementedError

    @property
    def replicas(self) -> int:
        """The copies that DataParallel makes."""
        raise NotImplementedError

    @property
    def loader(self) -> Mapping[str, Any] | None:
        """How batches arrive now, by setting. None without a loader."""
        raise NotImplementedError

    def can_batch_transforms(self) -> bool | None:
        """None where it is not known, since finding out would read samples."""
        return None

    def can_hold_data(self) -> bool:
        """False if reading the data set once is known not to do."""
        return True

    def can_resize(self) -> bool:
        """Whether the batch size can be set."""
        return True

    def epoch_samples(self) -> int | None:
        return None

    def is_own(self, setting: str) -> bool:
        """Whether the user's own code has this setting's value, with all that follows from it."""
        return False

    def allows(self, setting: str, doubt: str) -> bool:
        """Whether to apply a setting although it may change the training, as the clause says.

        A real run does not. A trial measures it, and notes that it is only for an edit.
        """
        if self.is_own(setting):
            return True
        edit = "edit the script" if self.is_script else "put it in the workload's baseline"
        reason = f"It could change the training: {doubt}. To have it all the same, {edit}."
        if self.is_real:
            self.refusals[setting] = reason
        elif (note := f"{EDIT_ONLY} {setting}. {reason}") not in self.notes:
            self.notes.append(note)
        return not self.is_real

    def start(self) -> None:
        for each in self.chosen:
            each.on_start(self)

    def wrap(self, model: Any, call: Any) -> Any:
        """The call with each optimisation around it. The last in their list is the innermost."""
        for each in reversed(self.chosen):
            call = each.on_model(self, model, call)
        return call

    def evidence(self) -> dict[str, Any]:
        found = {each.setting: self._detect(each)[0] for each in self._all}
        return {setting: own for setting, own in found.items() if own is not None}

    def applies(self, optimization: Any) -> bool:
        return self._detect(optimization)[1] is None

    def in_use(self) -> dict[str, Any]:
        found = {each.setting: each.in_effect(self) for each in self._all}
        return {setting: value for setting, value in found.items() if value is not None}

    def unapplied(self) -> dict[str, str]:
        """A sentence for each chosen setting that did not take effect."""
        return {
            each.setting: f"{name} did not take effect. "
            + re.sub(f"^{re.escape(name)} ", "It ", self._why_not(each))
            for each in self.chosen
            if not each.took_effect(self)
            for name in [f"{each.setting} = {json.dumps(each.value)}"]
        }

    def _why_not(self, each: Any) -> str:
        if each.value in each.needs_cuda and not self.on_gpu:
            return "It needs a CUDA device."
        if reason := self.refusals.get(each.setting):
            return reason
        cause = self._detect(each)[1] or each.idle_cause
        return f"{cause[0].upper()}{cause[1:]}."

    def _detect(self, each: Any) -> tuple[Any, str | None]:
        try:
            return each.detect(self), None
        except Unsupported as unfit:
            return False, str(unfit)


class ScriptFacts(Run):
    """What only a script's training can say. Times count from the end of its first step."""

    is_script = True
    may_read_samples = compares = False
    """Whether its end has come, in a trial; whether it is one side of a check."""
    epochs: int | None = None
    """Those that the script asks for, where that is plain."""
    known: Mapping[str, Any]
    """The evidence from the script's first run. A real run has none."""
    unchecked: list[str]
    """What a check must leave out, each as a clause."""
    free_bytes: int
    steps: int
    seconds: float
    is_validating: bool
    training_pass: Any
    """The latest over the training's loader, with its `loader` and `record`, or None."""
    built_optimizers: list[Any]
    sample_cache: Any

    def share_of(self, phase: str) -> float:
        raise NotImplementedError
