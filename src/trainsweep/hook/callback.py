"""What the hook does with the training that it finds. Each of its purposes has a subclass."""

from __future__ import annotations

import traceback
import weakref
from dataclasses import dataclass
from typing import Any, Callable

from trainsweep.hook.link import Link
from trainsweep.hook.loaders import LoaderPass
from trainsweep.runtime.places import Place


@dataclass(eq=False)
class Model:
    """A module with parameters that the program calls directly."""

    module: weakref.ref[Any]
    place: Place | None
    trains: bool = False
    call: Callable[..., Any] | None = None
    """What runs in its place, where a setting needs that."""


class Callback:
    """Does nothing. The observer calls each method at the moment that its name gives."""

    link: Link
    is_trial = False
    compares_steps = False
    """Whether it needs each step's loss and outcome, even if that means waiting for the GPU."""

    def before_length(self, loader: Any) -> None:
        pass

    def before_pass(self, current: LoaderPass) -> None:
        pass

    def found_model(self, model: Model, module: Any) -> None:
        pass

    def after_import(self) -> None:
        pass

    def keys_to_read(self, sampler: Any, keys: Any) -> Any:
        return keys

    def before_forward(self, module: Any, inputs: Any) -> None:
        """One that trains."""

    def before_backward(self, loss: Any) -> None:
        pass

    def wrap_backward(self, backward: Callable[..., Any]) -> Callable[..., Any]:
        return backward

    def before_update(self, optimizer: Any) -> None:
        pass

    def after_update(self, optimizer: Any) -> None:
        pass

    def in_validation(self, tracked: LoaderPass | None) -> None:
        """`tracked` is its loader's pass, if this forward pass tracks gradients."""

    def is_warm_up(self) -> bool:
        """Whether to leave out what would be the first step."""
        return False

    def after_skip(self) -> None:
        pass

    def restart_step(self) -> None:
        """What has run since the last step is no part of the next."""

    def after_step(self) -> None:
        pass

    def now_and_then(self) -> None:
        pass

    def at_exit(self) -> None:
        pass

    def fail(self, error: Exception) -> None:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{frame.filename.rpartition('/')[2]}:{frame.lineno}"
        self.link.send("fault", reason=f"{type(error).__name__} at {place}: {str(error)[:300]}")
