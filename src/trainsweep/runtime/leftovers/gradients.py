"""Finding the gradients that a backward pass computes, and that no update then uses."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from trainsweep.runtime.leaves import leaves_among, nodes_beneath
from trainsweep.runtime.places import Place


class GradientLook:
    """It follows the first steps. It reads no gradient, so it knows only of those set to None."""

    def __init__(self) -> None:
        self._weights: dict[int, Tensor] = {}
        self._first_values: dict[int, Tensor] = {}
        self._waiting: dict[int, set[Place | None]] = defaultdict(set)
        """For each weight, the backward passes that its gradient holds now."""
        self._reached: dict[Place | None, set[int]] = defaultdict(set)
        self._passes: Counter[Place | None] = Counter()
        self._used: set[tuple[Place | None, int]] = set()
        self._thrown: set[tuple[Place | None, int]] = set()
        self._versions: dict[int, int] = {}
        """What each gradient's version will be after the running pass."""
        self._changed: set[int] = set()
        """The weights whose gradients the script changes, as clipping does after reading all."""
        self._users: dict[Place | None, list[Any]] = defaultdict(list)

    def before_backward(self, loss: Tensor, place: Place | None) -> None:
        self._note_cleared()
        self._passes[place] += 1
        for weight in leaves_among(nodes_beneath([loss])) if self._passes[place] <= 2 else ():
            if getattr(weight, "_is_param", False) or type(weight).__name__ == "Parameter":
                self._weights[id(weight)] = weight
                self._reached[place].add(id(weight))
                self._first_values.setdefault(id(weight), _some_of(weight))
        for key in self._reached[place]:
            self._waiting[key].add(place)
            gradient = self._weights[key].grad
            self._versions[key] = 0 if gradient is None else gradient._version + 1

    def before_update(self, optimizer: Any) -> None:
        self._note_cleared()
        for key, version in self._versions.items():
            if (gradient := self._weights[key].grad) is not None and gradient._version > version:
                self._changed.add(key)
        self._versions = {}
        for weight in (own for group in optimizer.param_groups for own in group["params"]):
            for place in self._waiting.pop(id(weight), ()):
                self._used.add((place, id(weight)))
                self._users[place] += [] if optimizer in self._users[place] else [optimizer]

    def _note_cleared(self) -> None:
        for key in [key for key in self._waiting if self._weights[key].grad is None]:
            self._thrown |= {(place, key) for place in self._waiting.pop(key)}

    def unused(self, optimizers: Sequence[Any]) -> list[tuple[Place | None, float, list[Any]]]:
        """Each pass's line, its unused share of all gradients, and the optimizers it serves."""
        held = {id(w) for own in optimizers for group in own.param_groups for w in group["params"]}
        # Weights that the script moves by hand, or with a master copy, are no optimizer's either.
        idle = {
            key
            for key, weight in self._weights.items()
            if key not in held and _some_of(weight).equal(self._first_values[key])
        }

        def size(place: Place | None, keys: Any) -> int:
            return self._passes[place] * sum(self._weights[key].numel() for key in keys)

        whole = sum(size(place, keys) for place, keys in self._reached.items()) or 1
        found = []
        for place, keys in self._reached.items():
            unused = (
                k
                for k in keys - self._changed
                if (k in idle or (k in held and (place, k) in self._thrown))
                and (place, k) not in self._used
            )
            if self._users[place]:
                found.append((place, size(place, unused) / whole, self._users[place]))
        return found


def _some_of(weight: Tensor) -> Tensor:
    flat = weight.detach().reshape(-1)
    return flat[:: len(flat) // 64 + 1].clone()
