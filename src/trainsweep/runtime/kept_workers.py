"""Loader workers that stay for another pass, but only where new ones would do just the same.

A new worker has the data set as it is at that moment, a new seed, and a fresh `worker_init_fn`. So
a thread in each kept worker says whether its copy has changed, and then seeds it as a new one is.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import random
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info
from torch.utils.data._utils.worker import _generate_state

from trainsweep.runtime.datasets import epoch_followers
from trainsweep.runtime.state import State

_CHANGES_ITSELF = "each worker changes its copy of the data set, which a new worker would not have"
_PATIENCE_SECONDS = 30


class KeptWorkers:
    def __init__(self, count: int, collate: Any, init: Any) -> None:
        self._ends = [multiprocessing.Pipe() for _ in range(count)]
        self.worker_init_fn = _WorkerSide([end for _, end in self._ends], collate, init)
        self._are_as_new = True

    def may_stay(self, loader: Any, allows: Callable[[str, str], bool]) -> bool:
        """Whether the loader's workers may do the coming pass too."""
        iterator = loader._iterator
        if iterator is None or iterator._shutdown:
            return False
        if iterator._tasks_outstanding:  # a pass was broken off, and an empty one ends its reads
            iterator._index_sampler = ()
            iterator._reset(loader)
        iterator._index_sampler = loader._index_sampler
        self._are_as_new = self._are_as_new and self._ask(None)
        return self._are_as_new or allows("persistent_workers", _CHANGES_ITSELF)

    def renew(self, loader: Any, epoch: int | None = None) -> None:
        """Draw a base seed as a new iterator does, and give the workers that and any epoch."""
        seed = int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))
        self._are_as_new &= self._ask((seed if self._are_as_new else None, epoch))

    def _ask(self, message: Any) -> bool:
        for end, _ in self._ends:
            end.send(message)
        answers = [end.poll(_PATIENCE_SECONDS) and end.recv() for end, _ in self._ends]
        return all(answers)


@dataclass
class _WorkerSide:
    ends: list[Any]
    collate: Any
    init: Any

    def __call__(self, worker: int) -> None:
        info: Any = get_worker_info()
        state = State(info.dataset, self.collate)
        threading.Thread(target=self._answer, args=(info, state), daemon=True).start()
        if self.init is not None:
            self.init(worker)

    def _answer(self, info: Any, state: State) -> None:
        end = self.ends[info.id]
        with contextlib.suppress(EOFError, OSError):
            while True:
                message = end.recv()
                try:
                    if message is not None:
                        state = self._renew(info, state, *message)
                    is_fine = message is not None or not state.changed()
                except Exception:  # a new worker will meet it again, and report it
                    is_fine = False
                end.send(is_fine)

    def _renew(self, info: Any, state: State, seed: int | None, epoch: int | None) -> State:
        if epoch is not None and (followers := epoch_followers(info.dataset)):
            for follower in followers:
                follower.set_epoch(epoch)
            state = State(info.dataset, self.collate)
        if seed is None:
            return state
        object.__setattr__(info, "seed", seed + info.id)
        random.seed(info.seed)
        torch.default_generator.manual_seed(info.seed)
        np.random.seed(_generate_state(seed, info.id))  # noqa: NPY002
        if self.init is not None:
            self.init(info.id)
        return state
