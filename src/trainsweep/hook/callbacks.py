"""What the hook does with the training that it finds, for each purpose that it is started for."""

from __future__ import annotations

import os
import pkgutil
import traceback
from typing import Any

from trainsweep.hook import facts
from trainsweep.hook.feeding import Opener
from trainsweep.hook.loaders import LoaderPass
from trainsweep.hook.observer import Model, Observer

_BY_PURPOSE = {
    "watch": "callbacks:WatchCallback",
    "train": "applying:TrainCallback",
    "describe": "trials:DescribeCallback",
    "time": "trials:TimingCallback",
    "check": "check:CheckCallback",
    "profile": "profile:ProfileCallback",
}


class Callback:
    """Does nothing. The observer calls each method at the moment that its name gives."""

    is_trial = False
    compares_steps = False
    """Whether it needs each step's loss and outcome, even if that means waiting for the GPU."""

    def __init__(self, observer: Observer) -> None:
        self.observer, self.link = observer, observer.link

    def before_length(self, loader: Any) -> None:
        pass

    def before_pass(self, current: LoaderPass) -> Opener | None:
        return None

    def found_model(self, model: Model, module: Any) -> None:
        pass

    def before_update(self, optimizer: Any) -> None:
        pass

    def in_validation(self) -> None:
        pass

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


class WatchCallback(Callback):
    def after_step(self) -> None:
        if self.observer.steps == 1 and facts.device_of(self.observer).type == "cuda":
            self.link.send("gpu")

    def now_and_then(self) -> None:
        records = [record for record in self.observer.loaders.records.values() if record.batches]
        names = "place", "settings", "trains", "batches", "wait_seconds", "first", "last"
        if records:
            loaders = [{name: getattr(record, name) for name in names} for record in records]
            self.link.send_large("loaders", loaders=loaders)

    def at_exit(self) -> None:
        self.now_and_then()
        if self.observer.steps:
            self.link.send(
                "ticks",
                rank=int(os.environ.get("RANK") or 0),
                ticks=[self.observer.stamp("end")[0]],
            )


def callback_for(observer: Observer) -> Callback:
    """Each is imported only when it is wanted, since some need more than torch."""
    callback: Callback = pkgutil.resolve_name(
        f"trainsweep.hook.{_BY_PURPOSE[observer.config.purpose]}"
    )(observer)
    return callback
