"""Letting a line that starts a loader anew for each batch go on with one iterator."""

from __future__ import annotations

from functools import wraps
from typing import Any, Callable

from torch.utils.data import DataLoader

from trainsweep.runtime.datasets import length


def keep_one(is_the_line: Callable[[], bool]) -> None:
    start = DataLoader.__iter__

    @wraps(start)
    def start_or_go_on(loader: Any) -> Any:
        if not is_the_line():
            return start(loader)
        iterator = vars(loader).get("_trainsweep_iterator")
        if iterator is None or iterator._num_yielded >= (length(loader) or float("inf")):
            iterator = vars(loader)["_trainsweep_iterator"] = start(loader)
        return iterator

    DataLoader.__iter__ = start_or_go_on  # type: ignore[method-assign]
