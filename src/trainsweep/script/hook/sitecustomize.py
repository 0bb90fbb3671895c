"""Loaded by each Python that `trainsweep watch` starts: it times the program's DataLoaders.

That Python may be older than ours and lack trainsweep, so this file stands alone. It imports
torch only when the program does, and a fault here must never stop the program.
"""

from __future__ import annotations

import atexit
import contextlib
import importlib.util
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

_FOLDER = os.environ.get("TRAINSWEEP_WATCH", "")
_MODULE = "torch.utils.data.dataloader"
_SETTINGS = ("batch_size", "num_workers", "prefetch_factor", "pin_memory", "persistent_workers")
_loaders: dict[str, dict[str, Any]] = {}
_saved = [0.0]


def _save() -> None:
    _saved[0] = time.monotonic()
    if _loaders:
        with contextlib.suppress(Exception):
            draft = Path(_FOLDER, f"{os.getpid()}.draft")
            draft.write_text(json.dumps(list(_loaders.values()), default=str))
            draft.replace(draft.with_suffix(".json"))


def _record_of(loader: Any, began: float) -> dict[str, Any]:
    """A loader's counters, keyed by line and settings, as some loaders are rebuilt each epoch."""
    settings = {name: getattr(loader, name, None) for name in _SETTINGS}
    if settings["batch_size"] is None:
        settings["batch_size"] = getattr(loader.batch_sampler, "batch_size", None)
    place = getattr(loader, "_trainsweep_place", "?")
    blank = {"place": place, "settings": settings, "batches": 0, "wait_seconds": 0.0}
    return _loaders.setdefault(f"{place} {settings}", {**blank, "first": began, "last": began})


def _patch(module: Any) -> None:
    loader_type, iterator_type = module.DataLoader, module._BaseDataLoaderIter
    build, start, advance = loader_type.__init__, loader_type.__iter__, iterator_type.__next__

    def built(self: Any, *arguments: Any, **options: Any) -> None:
        build(self, *arguments, **options)
        caller = sys._getframe(1)
        self._trainsweep_place = f"{Path(caller.f_code.co_filename).name}:{caller.f_lineno}"

    def started(self: Any) -> Any:
        began = time.monotonic()
        iterator = start(self)
        with contextlib.suppress(Exception):
            iterator._trainsweep = record = _record_of(self, began)
            record["wait_seconds"] += time.monotonic() - began  # workers start here
        return iterator

    def advanced(self: Any) -> Any:
        record, began = getattr(self, "_trainsweep", None), time.monotonic()
        if record is None:
            return advance(self)
        try:
            batch = advance(self)
            record["batches"] += 1
            return batch
        finally:
            record["last"] = now = time.monotonic()
            record["wait_seconds"] += now - began
            if now - _saved[0] > 0.25:
                _save()

    from functools import wraps  # frameworks read DataLoader's signature to rebuild one

    loader_type.__init__, loader_type.__iter__ = wraps(build)(built), wraps(start)(started)
    iterator_type.__next__ = wraps(advance)(advanced)
    atexit.register(_save)
    os.register_at_fork(after_in_child=_loaders.clear)


class _WhenImported:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != _MODULE:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        execute = spec.loader.exec_module

        def execute_and_patch(module: Any) -> None:
            execute(module)
            with contextlib.suppress(Exception):
                _patch(module)

        spec.loader.exec_module = execute_and_patch
        return spec


def _install() -> None:
    """Install the import hook, then run any `sitecustomize` that this one hides."""
    sys.meta_path.insert(0, _WhenImported())
    sys.path[:] = [entry for entry in sys.path if entry != str(Path(__file__).parent)]
    ours = sys.modules.pop("sitecustomize")
    try:
        importlib.import_module("sitecustomize")
    except ModuleNotFoundError:
        pass
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if _FOLDER and __name__ == "sitecustomize":
    _install()
