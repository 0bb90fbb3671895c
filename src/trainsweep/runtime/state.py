"""All that a data set's samples could depend on in this process, and whether any of it changed.

That is its object graph, its classes, and the globals and closures that its code names. The code
of installed libraries is taken as fixed, and their objects are not.
"""

from __future__ import annotations

import copyreg
import dis
import functools
import gc
import inspect
import io
import operator
import os
import sys
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import PurePath
from typing import Any

from trainsweep.runtime import values
from trainsweep.runtime.places import is_users

_SCALARS = frozenset((type(None), bool, int, float, complex, str, bytes, range))
_WRAPPERS = (
    *(tuple, frozenset, slice, functools.partial, types.MethodType, types.SimpleNamespace),
    *(types.MappingProxyType, property, staticmethod, classmethod),
)
_LOOKS_UP_ANY_NAME = frozenset(("getattr", "vars"))
_MOST_OBJECTS = 2_000_000
_FEW_ITEMS, _MOST_NEAR_VIEWS = 64, 256
_MISSING = object()


class _Slots:
    """Places that hold objects. They have changed once any holds another one."""

    def __init__(self, ignored: tuple[type, ...]) -> None:
        self._ignored = ignored
        self.views: list[Any] = []
        self.getters: list[Any] = []

    def keep(self) -> None:
        self._lengths, self._items = list(map(len, self.views)), self._read()

    def changed(self) -> bool:
        if list(map(len, self.views)) != self._lengths:
            return True
        items = self._read()
        return not all(map(operator.is_, items, self._items)) and not all(
            now is then
            or (type(now) is type(then) and type(now) in _SCALARS and now == then)
            or (isinstance(now, self._ignored) and isinstance(then, self._ignored))
            for now, then in zip(items, self._items)
        )

    def _read(self) -> list[Any]:
        return [*chain.from_iterable(self.views), *map(functools.partial.__call__, self.getters)]


class State:
    def __init__(
        self,
        *roots: Any,
        ignored: tuple[type, ...] = (),
        by_identity: tuple[type, ...] = (),
        apart: Iterable[Any] = (),
        counts_draws: bool = True,
    ) -> None:
        """Objects of those classes may change, as may those set `apart`.

        An `ignored` one may also give way to another.
        """
        self._counts_draws = counts_draws
        self._closed = (*ignored, *by_identity)
        self.unopened: list[Any] = []
        """Its objects of those classes."""
        self.unbounded: str | None = None
        """Something in it whose changes cannot be seen, if there is any."""
        self.paths: list[str] = []
        """Its texts that may name a file or a folder."""
        self.generators: list[values.Value] = []
        self.has_iterator = False
        """Whether it holds one, which a read would move on for good."""
        self.tables: list[Any] = []
        """Its long lists, arrays and pandas tables."""
        self._near, self._far = _Slots(ignored), _Slots(ignored)
        self._values: list[values.Value] = []
        self._lists: list[list[Any]] = []
        self._undo: list[Callable[[], Any]] = []
        self._names = {"forward"}
        self._uncalled: dict[str, list[Any]] = defaultdict(list)
        self._pending: deque[tuple[Any, bool]] = deque((root, False) for root in roots)
        self._walk({id(item): item for item in apart})
        self._near.keep()
        self._far.keep()
        self._list_copies = list(map(list.copy, self._lists))
        self._cheap = values.cheapest(self._values)
        versions = [value.version for value in self._values if value.version is not None]
        self.glance = self._near.views, self._near.getters + versions[: values.MOST_CHEAP_VALUES]
        """Containers and partials, which give other objects after most changes."""
        self.has_arrays = any(value.size and not value.hint for value in self._values)

    def changed(self) -> bool:
        return (
            self._near.changed()
            or self._far.changed()
            or self._lists != self._list_copies
            or any(value.changed() for value in self._values)
        )

    def visibly_changed(self) -> bool:
        """The part of `changed` that takes microseconds: attributes, globals and small arrays."""
        return self._near.changed() or any(changed() for changed in self._cheap)

    def undo(self) -> None:
        """Put back what a read may have changed: attributes, caches, counters and generators."""
        for undo in self._undo:
            undo()
        for now, then in zip(self._lists, self._list_copies):
            now[:] = then
        for value in self._values:
            value.undo()

    def _walk(self, seen: dict[int, Any]) -> None:
        while self._pending:
            item, in_bulk = self._pending.popleft()
            if type(item) is str or isinstance(item, PurePath):
                self.paths.append(str(item))
            elif type(item) not in _SCALARS and id(item) not in seen:
                seen[id(item)] = item
                self._visit(item, in_bulk)
            if len(seen) > _MOST_OBJECTS:
                self.unbounded = f"over {_MOST_OBJECTS:,} objects"
                return

    def _add(self, items: Iterable[Any], in_bulk: bool = False) -> None:
        self._pending.extend((item, in_bulk) for item in items)

    def _visit(self, item: Any, in_bulk: bool) -> None:
        if issubclass(kind := type(item), self._closed):
            return self.unopened.append(item)
        if not in_bulk and values.is_table(item, _FEW_ITEMS) and len(item) <= _MOST_OBJECTS:
            self.tables.append(item)
        if issubclass(kind, (list, dict, set, deque)):
            self._container(item, in_bulk)
        elif issubclass(kind, _WRAPPERS):
            parts = item if issubclass(kind, (tuple, frozenset)) else gc.get_referents(item)
            self._add(parts, in_bulk or len(parts) > _FEW_ITEMS)
        elif issubclass(kind, types.FunctionType):
            return self._function(item)
        elif issubclass(kind, type):
            return self._class(item)
        elif issubclass(kind, types.ModuleType):
            return self._module(item, list(vars(item)))
        elif kind is types.BuiltinFunctionType:  # such as a generator's `random`
            self._names.add(item.__name__)  # the code may know it by another
            return self._add([] if inspect.ismodule(item.__self__) else [item.__self__])
        elif kind is weakref.ref:
            return self._add([item()])
        elif not values.is_plain_object(item):
            return self._opaque(item)
        if kind not in (list, dict, tuple):
            self._object(item, in_bulk)
        return None

    def _container(self, item: Any, in_bulk: bool) -> None:
        is_dict, is_large = isinstance(item, dict), len(item) > _FEW_ITEMS
        views: list[Any] = [dict.keys(item), dict.values(item)] if is_dict else [item]
        kinds = set(map(type, views[-1]))
        if not kinds <= _SCALARS or str in kinds:
            self._add(views[-1], in_bulk or is_large)
        if type(item) is list and kinds <= _SCALARS and (in_bulk or is_large):
            self._lists.append(item)  # equal lists are far quicker to tell
            return
        is_near = not (in_bulk or is_large) and len(self._near.views) < _MOST_NEAR_VIEWS
        (self._near if is_near else self._far).views += views
        if not in_bulk:
            kept = dict(zip(*views)) if is_dict else list(item)
            self._undo.append(functools.partial(_refill, item, kept))

    def _object(self, item: Any, in_bulk: bool) -> None:
        self._add([type(item), getattr(item, "__dict__", None)], in_bulk)
        for name in copyreg._slotnames(type(item)):  # type: ignore[attr-defined]
            get = functools.partial(getattr, item, name, _MISSING)
            self._slot(get, functools.partial(object.__setattr__, item, name), in_bulk)

    def _slot(self, get: Callable[[], Any], put: Callable[[Any], Any], in_bulk: bool) -> None:
        (self._far if in_bulk else self._near).getters.append(get)
        if (held := get()) is not _MISSING:
            self._add([held], in_bulk)
            self._undo.append(lambda: get() is held or put(held))

    def _opaque(self, item: Any) -> None:
        self.has_iterator |= isinstance(item, Iterator) and not isinstance(item, io.IOBase)
        try:
            value, inside = values.value_of(item)
        except Exception:
            self.unbounded = self.unbounded or f"a {type(item).__module__}.{type(item).__name__}"
            return
        self._add(inside)
        if value is not None:
            self._values += [value] if self._counts_draws or not value.is_generator else []
            self.generators += [value] if value.is_generator else []

    def _class(self, kind: type) -> None:
        """A method counts once some code names it. A library's base class may call any."""
        own = [base for base in kind.__mro__ if _is_users(sys.modules.get(base.__module__))]
        others = {base.__name__ for base in kind.__mro__ if base not in own}
        calls_any = not others <= {"object", "Generic", "ABC", "Dataset", "IterableDataset"}
        for base in own:
            copyreg._slotnames(base)  # type: ignore[attr-defined]  # a copy would add them later
            self._near.views.append(vars(base).keys())
            for name, held in vars(base).items():
                is_code = callable(held) or isinstance(held, (property, classmethod, staticmethod))
                is_special = name.startswith("__")
                if name == "__init__" or (is_special and not is_code):
                    continue
                get = functools.partial(vars(base).get, name, _MISSING)
                if is_code and not (is_special or calls_any or self._is_named(name)):
                    self._near.getters.append(get)
                    self._uncalled[name].append(held)
                else:
                    self._slot(get, functools.partial(setattr, base, name), False)

    def mentions(self, names: Iterable[str]) -> bool:
        """Whether any of the user's functions that it reaches uses one of these names."""
        return not self._names.isdisjoint(names)

    def _is_named(self, name: str) -> bool:
        return name in self._names or not self._names.isdisjoint(_LOOKS_UP_ANY_NAME)

    def _function(self, function: Any) -> None:
        for cell in function.__closure__ or ():
            put = functools.partial(setattr, cell, "cell_contents")
            self._slot(functools.partial(_contents, cell), put, False)
        if not is_users(function.__code__.co_filename) and not _is_typed_in(function):
            return
        for name in ("__defaults__", "__kwdefaults__", "__dict__"):
            get, put = (functools.partial(way, function, name) for way in (getattr, setattr))
            self._slot(get, put, False)
        steps = list(instructions(function.__code__))
        names = {step.argval for step in steps if step.opcode in dis.hasname}
        self._names |= names
        for name in [name for name in self._uncalled if self._is_named(name)]:
            self._add(self._uncalled.pop(name))
        if names & {"globals", "eval", "exec"}:
            self.unbounded = f"the code of {function.__name__}, which may read any variable"
        self._add([os.environ._data] if names & {"environ", "getenv"} else [])  # type: ignore[attr-defined]
        self._add(
            step.argval
            for step in steps
            if step.opname == "LOAD_CONST" and type(step.argval) is str
        )
        read = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")}
        self._variables(function.__globals__, read, names)
        imported = {step.argval for step in steps if step.opname == "IMPORT_NAME"}
        self._variables(sys.modules, imported & set(sys.modules), names)

    def _variables(self, holder: dict[str, Any], read: Iterable[str], names: set[str]) -> None:
        """Watch these variables and, of one that is a module, its attributes among `names`."""
        for name in read:
            if inspect.ismodule(held := holder.get(name)):
                named = not names & _LOOKS_UP_ANY_NAME
                self._module(held, names - {name} if named else list(vars(held)), names)
            else:
                get = functools.partial(holder.get, name, _MISSING)
                self._slot(get, functools.partial(holder.__setitem__, name), False)

    def _module(self, module: Any, read: Iterable[str], names: Any = frozenset()) -> None:
        if _is_users(module):
            own = [name for name in read if not name.startswith("__")]
            inner = [name for name in own if inspect.ismodule(vars(module).get(name))]
            self._variables(vars(module), set(own) - set(inner), names)
            self._add(vars(module)[name] for name in inner)


def _is_users(module: Any) -> bool:
    """A script that is typed in, as in a notebook, has no file."""
    file = getattr(module, "__dict__", {}).get("__file__")
    return is_users(file) if file else getattr(module, "__name__", "") == "__main__"


def _is_typed_in(function: Any) -> bool:
    return bool(function.__globals__.get("__name__") == "__main__")


def instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    for step in dis.get_instructions(code):
        yield from instructions(step.argval) if inspect.iscode(step.argval) else [step]


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _refill(container: Any, items: Any) -> None:
    now, then = (
        chain(dict.keys(side), dict.values(side)) if isinstance(side, dict) else side
        for side in (container, items)
    )
    if len(container) != len(items) or not all(map(operator.is_, now, then)):
        container.clear()
        (getattr(container, "extend", None) or container.update)(items)
