"""What an optimisation says of itself, and the moments at which it may act."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Callable, ClassVar

from trainsweep.errors import Unsupported
from trainsweep.optimizations.records import Edit, Move, Script, Situation

if TYPE_CHECKING:
    from trainsweep.optimizations.run import Run

Call = Callable[..., Any]
"""Given a model and then its arguments, it runs the forward pass."""


class Optimization:
    """One setting. Class methods run in any process, and the others beside the model."""

    setting: ClassVar[str]
    helps: ClassVar[tuple[str, ...]] = ()
    """The bottlenecks, and the phases of a profile, for which it is worth trying."""
    needs_cuda: ClassVar[tuple[Any, ...]] = ()
    """The values that a CPU cannot run."""
    needs_capability: ClassVar[Mapping[Any, int]] = {}
    """For a value, the least major compute capability of a GPU that runs it."""
    needs_loader: ClassVar[bool] = False
    for_scripts: ClassVar[bool] = True
    not_for_scripts: ClassVar[tuple[Any, ...]] = ()
    """The values that would undo what a script does itself."""
    for_workloads: ClassVar[bool] = True
    is_flag: ClassVar[bool] = True
    """Whether a line or two switch it on in one's own code."""
    moves_data: ClassVar[bool] = False
    """Whether it changes the way that data comes, so that other changes deserve another try."""
    rivals: ClassVar[tuple[str, ...]] = ()
    """The settings beside which it takes no effect."""
    acts_early: ClassVar[bool] = False
    """Whether it acts before the training begins, so that a script must start afresh for it."""
    first_trial_seconds: ClassVar[float] = 0.0
    """What its first trial takes beyond another's, at least."""
    idle_cause: ClassVar[str] = (
        "it cannot be set from outside this script. If the script has a flag for it, sweep that"
        " through {NAME}"
    )
    """The likeliest reason that it took no effect where it applies, as a clause."""

    def __init__(self, value: Any) -> None:
        self.value = value

    @classmethod
    def script_refusal(cls, value: Any) -> str | None:
        """Why this value cannot be given to a script from outside, as a clause."""
        is_possible = cls.for_scripts and value not in cls.not_for_scripts
        return None if is_possible else "the script's own code decides that"

    @classmethod
    def suggest(cls, at: Situation) -> Iterator[Move]:
        """The moves worth trying. The ranking drops what is on already, or cannot run."""
        yield from ()

    @classmethod
    def setup_seconds(cls, settings: Mapping[str, Any], baseline: Situation) -> float:
        """An estimate of what it adds to the set-up of each of a workload's trials."""
        return 0.0

    @classmethod
    def explain(cls, value: Any, script: Script) -> list[Edit]:
        """The edits that do in the script what was measured."""
        return []

    def detect(self, run: Run) -> Any:
        """Evidence that it applies, as JSON. Raises `Unsupported` with a clause if it does not."""
        return True

    def on_start(self, run: Run) -> None:
        """Before a model's first call."""

    def on_loader(self, run: Run, options: dict[str, Any]) -> None:
        """Choose how a script's training loader is read. See `runtime/feeding.py`."""

    def on_model(self, run: Run, model: Any, call: Call) -> Call:
        """Return what runs in place of `call`."""
        return call

    def on_backward(self, run: Run, backward: Callable[..., Any]) -> Callable[..., Any]:
        """Return what runs in place of a script's `torch.autograd.backward`, for one pass."""
        return backward

    def on_odd_batch(self, run: Run) -> AbstractContextManager[Any] | None:
        """What surrounds a workload's passes over a batch whose size is rare."""
        return None

    def optimizer_options(self, run: Run) -> dict[str, Any]:
        """Keywords for a workload's optimizer."""
        return {}

    def before_update(self, run: Run, optimizer: Any) -> None:
        """Before a script's optimizer steps, and again once a closure has made its gradients."""

    def after_update(self, run: Run, optimizer: Any) -> None:
        pass

    def in_effect(self, run: Run) -> Any:
        """The value that the training is seen to have, whoever set it. None if it has none."""
        return None

    def took_effect(self, run: Run) -> bool:
        return bool(self.in_effect(run) == self.value)


class Switch(Optimization):
    """A switch of the whole process, which a workload's case turns off as well as on."""

    _left_on: ClassVar[bool] = False
    """Whether an earlier training in this process turned it on."""

    def is_on(self) -> bool:
        raise NotImplementedError

    def turn(self, on: bool) -> None:
        raise NotImplementedError

    def on_start(self, run: Run) -> None:
        if self.in_effect(run) and not (self.value or self._left_on or run.is_script):
            run.notes.append(
                f"The workload turns {self.setting} on by itself, and this case turned it off."
                " Put it in the baseline's Settings instead."
            )
        self.turn(self.value)
        type(self)._left_on = self.value

    def in_effect(self, run: Run) -> bool:
        return (run.on_gpu or not self.needs_cuda) and run.applies(self) and self.is_on()


class LoaderOption(Optimization):
    """An option of the training's loader. A workload's feed is built with it."""

    needs_loader = True

    def detect(self, run: Run) -> Any:
        if run.is_script and run.loader is None:
            raise Unsupported("the script trains without a DataLoader")
        return True

    def on_loader(self, run: Run, options: dict[str, Any]) -> None:
        options[self.setting] = self.value

    def in_effect(self, run: Run) -> Any:
        return run.loader and run.loader.get(self.setting)

    @classmethod
    def explain(cls, value: Any, script: Script) -> list[Edit]:
        if script.framework == "transformers":
            return [Edit("framework", {f"dataloader_{cls.setting}": value})]
        return [Edit("loader", {cls.setting: value})]
