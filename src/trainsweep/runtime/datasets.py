"""Asking a data set what a DataLoader would."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch.utils.data import IterableDataset


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset)


def length(sized: Any) -> int | None:
    """None where it has no `__len__`, or one that refuses, as some streams do."""
    try:
        return len(sized)
    except Exception:
        return None


def fetch(dataset: Any, keys: Sequence[Any]) -> Any:
    """What `collate` is given for these keys. `__getitems__` need not make that a list."""
    if getattr(dataset, "__getitems__", None):
        return dataset.__getitems__(list(keys))
    return [dataset[key] for key in keys]


def epoch_followers(holder: Any) -> list[Any]:
    """What has a `set_epoch`: this data set or sampler, or else those that it wraps."""
    if callable(getattr(holder, "set_epoch", None)):
        return [holder]
    own = getattr(holder, "__dict__", {})
    inner = [own[name] for name in ("dataset", "sampler", "batch_sampler") if name in own]
    inner += own["datasets"] if isinstance(own.get("datasets"), (list, tuple)) else []
    return list({id(found): found for part in inner for found in epoch_followers(part)}.values())


class CachedSamples:
    """The data set that a loader reads in place of the script's."""

    def __init__(self, dataset: Any, cache: Any) -> None:
        self.dataset, self._cache = dataset, cache

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, key: Any) -> Any:
        return self._cache.read([key])[0]

    def __getitems__(self, keys: Sequence[Any]) -> list[Any]:
        return list(self._cache.read(keys))

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("dataset"), name)
