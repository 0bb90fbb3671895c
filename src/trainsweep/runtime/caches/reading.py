"""Reading a sample in two parts: a fixed one, whose results can be kept, and the rest."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import nn

from trainsweep.errors import Unsupported
from trainsweep.runtime.caches.first_draw import Level
from trainsweep.runtime.caches.rewrite import READING, Rewritten, rewrite


class SplitPlaces:
    """Where each function and each `Compose` on the way to a first draw is split."""

    def __init__(self, ways: Sequence[Sequence[Level]]) -> None:
        """Of the ways through a function or a `Compose`, the one that draws first counts."""
        self.functions: dict[CodeType, Rewritten] = {}
        self.halves: dict[int, tuple[Any, Any, Any]] = {}
        """By its id: a `Compose`, its fixed steps, and the others."""
        for levels in sorted(ways, key=lambda levels: [level.line for level in levels]):
            for number, level in enumerate(levels):
                called = levels[number + 1 :]
                if number and _steps(level.owner):
                    self._halve(level.owner, called)
                    break
                if number and isinstance(level.owner, nn.Module):
                    break
                with contextlib.suppress(Unsupported):
                    if level.code not in self.functions:
                        self.functions[level.code] = rewrite(level, next(iter(called), None))
                if not getattr(self.functions.get(level.code), "goes_deeper", False):
                    break

    def _halve(self, whole: Any, called: Sequence[Level]) -> None:
        steps = _steps(whole)
        running = (n for level in called for n, step in enumerate(steps) if step is level.owner)
        count = next(running, 0)
        if id(whole) in self.halves:
            count = min(count, len(_steps(self.halves[id(whole)][1])))
        self.halves[id(whole)] = (
            whole,
            _with_steps(whole, steps[:count]),
            _with_steps(whole, steps[count:]),
        )

    def random_steps(self) -> list[Any]:
        """The transforms that run only after the fixed part."""
        fixed = [step for _, head, _ in self.halves.values() for step in _steps(head)]
        later = (step for _, _, tail in self.halves.values() for step in _steps(tail))
        return [step for step in later if not any(step is own for own in fixed)]


def _steps(whole: Any) -> list[Any]:
    steps = whole if isinstance(whole, nn.Sequential) else getattr(whole, "transforms", None)
    is_list = callable(whole) and isinstance(steps, (list, tuple, nn.Sequential))
    is_in_order = isinstance(whole, nn.Sequential) or "Compose" in type(whole).__name__
    return list(steps or ()) if is_list and is_in_order else []


def _with_steps(whole: Any, steps: list[Any]) -> Any:
    if isinstance(whole, nn.Sequential):
        return nn.Sequential(*steps)
    part = copy.copy(whole)
    part.transforms = type(whole.transforms)(steps)
    return part


class SplitRead:
    """One read. A miss gathers what each split function needs to go on, and a hit hands it out."""

    def __init__(
        self, splits: SplitPlaces, kept: list[Any] | None, done: Callable[[list[Any]], None]
    ) -> None:
        """A miss calls `done` with what it has gathered, at the end of the fixed part."""
        self._splits, self._done = splits, done
        self.is_hit, self._kept = kept is not None, kept or []

    def sample(self, dataset: Any, key: Any) -> Any:
        if self._splits.functions:
            read = dataset.__getitem__
            return self.resume(read) if self.is_hit else self.enter(read)(key)
        if not self.is_hit:
            self._kept.append(dataset[key])
            self._done(self._kept)
        return self._kept[0]

    def keep(self, variables: Mapping[str, Any], names: Sequence[str], is_last: bool) -> None:
        self._kept.append({name: variables[name] for name in names if name in variables})
        if is_last:
            self._done(self._kept)

    def take(self) -> Any:
        return self._kept.pop(0)

    def enter(self, callee: Any) -> Any:
        if (found := self._rewritten(callee)) is not None:
            return partial(found[0], *found[1:], **{READING: self})
        _, head, tail = self._splits.halves.get(id(callee), (None, None, callee))

        def call(*arguments: Any, **options: Any) -> Any:
            if _steps(head):
                result = head(*arguments, **options)
                options = options if arguments else result
                arguments = (result,) if len(arguments) == 1 else tuple(result) if arguments else ()
            self._kept.append((arguments, options))
            self._done(self._kept)
            return tail(*arguments, **options)

        return call

    def resume(self, callee: Any) -> Any:
        if (found := self._rewritten(callee)) is None:
            arguments, options = self.take()
            return self._splits.halves.get(id(callee), [callee])[-1](*arguments, **options)
        code = found[0].__code__
        named = code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]
        return found[0](*[None] * code.co_argcount, **{**dict.fromkeys(named), READING: self})

    def _rewritten(self, callee: Any) -> tuple[Any, ...] | None:
        """The callee's split function, and any object that it is bound to."""
        function = callee if isinstance(callee, (FunctionType, MethodType)) else callee.__call__
        bound = [function.__self__] if isinstance(function, MethodType) else []
        split = self._splits.functions.get(getattr(function, "__code__", None))  # type: ignore[arg-type]
        if split is None or id(callee) in self._splits.halves:
            return None
        return split.of(getattr(function, "__func__", function)), *bound
