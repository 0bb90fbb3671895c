"""Running small programs under the hook: each in a fork of one Python, or in this process."""

import contextlib
import gc
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch

from tests.support.commands import ENVIRONMENT
from trainsweep.hook import installing, patches
from trainsweep.hook.link import HookConfig, Link
from trainsweep.optimizations.drop_leftovers import DropLeftovers
from trainsweep.runtime import layout
from trainsweep.runtime.caches import sample_look
from trainsweep.runtime.leftovers import switches

_EACH_CALL = """
import json, os, sys
from trainsweep.hook import patches
for call in sys.argv[1:]:
    if not (pid := os.fork()):
        value = eval(call)
        patches.observer.at_exit()
        print(json.dumps([call, os.getpid(), value]), flush=True)
        os._exit(0)
    assert not os.waitpid(pid, 0)[1], call
"""


def under_hook(folder, purpose, code, calls, **variables):
    """For each call, its `value` and the hook's last event of each name."""
    (folder / "program.py").write_text(code + _EACH_CALL)
    link = Link.create(folder / "link", HookConfig(purpose, seed=0))
    done = subprocess.run(
        [sys.executable, "program.py", *calls],
        cwd=folder,
        env=link.environment(ENVIRONMENT | variables),
        capture_output=True,
        text=True,
    )
    events = link.receive()
    link.close()
    assert done.returncode == 0, done.stderr
    assert [event for event in events if event["event"] == "fault"] == []
    return {
        call: {"value": value} | {event["event"]: event for event in events if event["pid"] == pid}
        for call, pid, value in map(json.loads, done.stdout.splitlines())
    }


@contextlib.contextmanager
def hooked(folder, settings, purpose="train", **options):
    """The hook in this very process, which is then put back. Yields the optimisations' `Run`."""
    loader, optimizer = torch.utils.data.dataloader, sys.modules["torch.optim.optimizer"]
    patched = {
        loader.DataLoader: ("__init__", "__len__", "__iter__"),
        loader._BaseDataLoaderIter: ("__next__", "_next_index", "_reset"),
        torch.nn.Module: ("__call__",),
        torch.autograd: ("backward", "grad"),
        torch.optim.Optimizer: ("__init__",),
        torch.amp.GradScaler: ("step",),
        torch.cuda.CUDAGraph: ("capture_begin", "capture_end", "replay"),
        torch: ("save", "set_anomaly_enabled"),
        torch.cuda: ("empty_cache", "synchronize"),
        torch.utils.data._utils.fetch._MapDatasetFetcher: ("fetch",),
        torch.utils.data._utils.worker: ("_worker_loop",),
        gc: ("collect",),
        os: ("putenv",),
        switches: ("dropped",),
        torch.Tensor: ("view",),
    }
    config = HookConfig(purpose, settings, options={"free_bytes": 2**32} | options)
    with contextlib.ExitStack() as stack:
        for holder, names in patched.items():
            for name in names:
                stack.enter_context(mock.patch.object(holder, name, getattr(holder, name)))
        for hooks in (
            optimizer._global_optimizer_pre_hooks,
            optimizer._global_optimizer_post_hooks,
        ):
            stack.enter_context(mock.patch.dict(hooks))
        for seen in (switches.asked, switches.calls, sample_look._rooms):
            stack.enter_context(mock.patch.dict(seen, clear=True))
        is_chosen = bool(settings.get(DropLeftovers.setting))
        DropLeftovers.before_script(is_chosen=is_chosen, is_real=purpose == "train")
        stack.enter_context(mock.patch.object(layout, "_on_failed_view", []))
        link = Link.create(Path(tempfile.mkdtemp(dir=folder)), config)
        stack.callback(link.close)
        with (
            mock.patch("os.register_at_fork"),
            mock.patch("atexit.register"),
            mock.patch.multiple(patches, when_imported=mock.DEFAULT),
            mock.patch.multiple(installing, when_imported=mock.DEFAULT),
        ):
            patches._off = False
            observer = installing.install(link, config)
        stack.callback(_end_workers)
        yield observer.callback.run
        assert [event for event in link.receive() if event["event"] == "fault"] == []


def _end_workers():
    """The hook keeps them until its process ends. The collector would wait 5 s for each."""
    for item in gc.get_objects() if multiprocessing.active_children() else ():
        if type(item) is torch.utils.data.dataloader._MultiProcessingDataLoaderIter:
            item._shutdown_workers()
