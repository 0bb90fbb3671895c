"""A DataLoader's workers: starting them quickly, and saying why they cannot read some data."""

import multiprocessing
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing import forkserver
from traceback import format_exception
from types import FunctionType, ModuleType
from typing import Any
from unittest.mock import patch

from torch.utils.data import DataLoader, get_worker_info

from trainsweep.errors import Unsupported
from trainsweep.training.batches import tensors

_IN_WORKERS = ("trainsweep.data", "trainsweep.training.batches", "trainsweep.cli.app")
_ON_THE_CARD = (
    "The data set or collate uses the GPU, and {}. Keep them on the CPU, or set num_workers = 0"
    " and pin_memory = false."
)
_NO_WORKERS = _ON_THE_CARD.format("loader workers cannot")


@dataclass(frozen=True)
class CountingCollate:
    """Counts samples before collation, where no tensor's shape can mislead."""

    collate: Callable[[list[Any]], Any]

    def __call__(self, samples: list[Any]) -> tuple[int, Any]:
        batch = self.collate(samples)
        # A worker that was not forked can get this far, and its batches would not outlive it.
        if get_worker_info() and any(tensor.is_cuda for tensor in tensors(batch)):
            raise Unsupported(_NO_WORKERS)
        return len(samples), batch


def read(loader: DataLoader[Any]) -> Iterator[Any]:
    """One pass over the loader. Raises `Unsupported` if its data is already on the card.

    A trial read in this process would use up a stream, or open files that workers then share.
    """
    try:
        yield from loader
    except RuntimeError as error:
        if "cannot pin 'torch.cuda" in str(error):
            raise Unsupported(_ON_THE_CARD.format("only host memory can be pinned")) from error
        in_worker = f"re-initialize CUDA|CUDA.*initialization error|_share_cuda_|{_NO_WORKERS}"
        if loader.num_workers and re.search(in_worker, "".join(format_exception(error))):
            raise Unsupported(_NO_WORKERS) from error
        if loader.num_workers and isinstance(error, Unsupported):  # without the worker's traceback
            raise Unsupported(str(error).rpartition("Unsupported: ")[2].strip()) from error
        raise


def validation_batches(
    dataset: Any, batch_size: int, collate: Callable[[list[Any]], Any], workers: int
) -> Iterator[Any]:
    """One pass, in this process if workers cannot read the data: validation is not timed."""
    options = worker_options(workers)
    loader = DataLoader(dataset, batch_size, collate_fn=CountingCollate(collate), **options)
    try:
        for _, batch in read(loader):
            workers = 0  # too late to start again
            yield batch
    except Unsupported:
        if not workers:
            raise
        yield from validation_batches(dataset, batch_size, collate, 0)


def worker_options(workers: int) -> dict[str, Any]:
    """The DataLoader's arguments for that many workers. Starts the fork server, if they use one."""
    if not workers:
        return {}
    method = multiprocessing.get_start_method()
    options = {"num_workers": workers, "multiprocessing_context": method}
    if method != "forkserver":
        return options
    # Without a preload, each worker would import torch anew in each epoch.
    preloaded = forkserver._forkserver._preload_modules  # type: ignore[attr-defined]
    forkserver.set_forkserver_preload(list(dict.fromkeys([*preloaded, "torch", *_libraries()])))
    # Some imports ask whether CUDA is available, and the usual way of asking starts it.
    with patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"):
        forkserver.ensure_running()
    return options | {"worker_init_fn": _end_with_parent}


def _libraries() -> list[str]:
    """The installed modules that a worker imports when it imports the user's code.

    That code itself is left out, since it may start CUDA or draw random numbers as it loads.
    """
    modules = {name: vars(m) for name, m in sys.modules.copy().items() if type(m) is ModuleType}
    files = {name: str(names.get("__file__") or "") for name, names in modules.items()}
    ours = {name for name in files if name.partition(".")[0] == "trainsweep"}
    installed = {name for name, file in files.items() if "-packages" in file} - ours
    standard = {name for name in files if name.partition(".")[0] in sys.stdlib_module_names}
    users = {name for name, file in files.items() if file} - installed - standard - ours
    users |= {name for name in ours if name.startswith(_IN_WORKERS)}
    used = {_home(value) for name in users for value in list(modules[name].values())}
    # `import scipy.stats` leaves only `scipy` to be seen.
    inner = {name for name in installed if name.rpartition(".")[0] in used and "._" not in name}
    return sorted((used & installed | inner) - {"__main__", "__mp_main__"})


def _home(value: Any) -> str:
    if issubclass(type(value), ModuleType):
        return str(value.__name__)
    return str((value if issubclass(type(value), type | FunctionType) else type(value)).__module__)


def _end_with_parent(_: int) -> None:
    """End this worker when the training process ends. torch would watch the fork server."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
