"""A DataLoader's workers: starting them quickly, and saying why they cannot read some data."""

import gc
import multiprocessing
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass
from multiprocessing import forkserver, reduction
from traceback import extract_tb, format_exception
from types import FunctionType, ModuleType
from typing import Any
from unittest.mock import patch

import torch
from torch.utils.data import DataLoader, get_worker_info

from trainsweep.errors import Unsupported
from trainsweep.runtime.batches import tensors

_IN_WORKERS = ("trainsweep.data", "trainsweep.runtime.batches", "trainsweep.cli.app")
_ON_THE_GPU = (
    "The data set or collate uses the GPU, and {}. Keep them on the CPU, or set num_workers = 0"
    " and pin_memory = false."
)
_NO_WORKERS = _ON_THE_GPU.format("loader workers cannot")

# A worker aborts if it collects garbage of its parent's that holds CUDA objects, as an earlier
# training leaves behind.
os.register_at_fork(after_in_child=lambda: gc.freeze() if torch.cuda._is_in_bad_fork() else None)


@dataclass(frozen=True)
class CountingCollate:
    """Counts samples before collation, where no tensor's shape can mislead."""

    collate: Callable[[list[Any]], Any]

    def __call__(self, samples: list[Any]) -> tuple[int, Any]:
        batch = self.collate(samples)
        # A worker that was not forked can get this far, and its batches would not outlive it.
        if get_worker_info() and any(tensor.is_cuda for tensor in tensors(batch)):
            raise Unsupported(_NO_WORKERS)
        return len(samples) if isinstance(samples, Sized) else 0, batch


@dataclass(frozen=True)
class WorkerStart:
    """What each worker does first."""

    users: Callable[[int], None] | None
    watches_parent: bool

    def __call__(self, worker: int) -> None:
        # Ctrl-C may cut the handing over of a batch short, which a thread here would report.
        report, hung_up = sys.excepthook, (ConnectionError, EOFError)
        sys.excepthook = lambda kind, *rest: issubclass(kind, hung_up) or report(kind, *rest)
        if self.watches_parent:
            _end_with_parent()
        if self.users is not None:
            self.users(worker)


def read(loader: DataLoader[Any]) -> Iterator[Any]:
    """One pass over the loader. Raises `Unsupported` if its workers or pinning cannot work.

    A trial read in this process would use up a stream, or open files that workers then share.
    """
    try:
        yield from loader
    except Exception as error:
        frames = extract_tb(error.__traceback__)
        if any(f.name == "dump" and f.filename == reduction.__file__ for f in frames) and (
            not re.search("_share_cuda_|CUDA", "".join(format_exception(error)))
        ):
            raise Unsupported(_not_picklable(error)) from error
        if not isinstance(error, RuntimeError):
            raise
        if "cannot pin 'torch.cuda" in str(error):
            raise Unsupported(_ON_THE_GPU.format("only host memory can be pinned")) from error
        in_worker = f"re-initialize CUDA|CUDA.*initialization error|_share_cuda_|{_NO_WORKERS}"
        if loader.num_workers and re.search(in_worker, "".join(format_exception(error))):
            raise Unsupported(_NO_WORKERS) from error
        if loader.num_workers and isinstance(error, Unsupported):  # without the worker's traceback
            raise Unsupported(str(error).rpartition("Unsupported: ")[2].strip()) from error
        raise


def _not_picklable(error: Exception) -> str:
    return (
        f"Workers that start by {multiprocessing.get_start_method()} need a data set, collate and"
        f" worker_init_fn that pickle, and these do not ({error}). Use top-level functions and"
        " classes in place of lambdas and local ones, and open files on first use; or set"
        " num_workers = 0."
    )


def worker_options(workers: int, init: Callable[[int], None] | None = None) -> dict[str, Any]:
    """The DataLoader's arguments for that many workers. Starts the fork server, if they use one."""
    if not workers:
        return {}
    method = multiprocessing.get_start_method()
    options = {"num_workers": workers, "multiprocessing_context": method}
    options["worker_init_fn"] = WorkerStart(init, watches_parent=method == "forkserver")
    if method != "forkserver":
        return options
    # Without a preload, each worker would import torch anew in each epoch.
    preloaded = forkserver._forkserver._preload_modules  # type: ignore[attr-defined]
    forkserver.set_forkserver_preload(list(dict.fromkeys([*preloaded, "torch", *_libraries()])))
    # Some imports ask whether CUDA is available, and the usual way of asking starts it.
    with patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"):
        forkserver.ensure_running()
    return options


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


def _end_with_parent() -> None:
    """End this worker when the training process ends. torch would watch the fork server."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
