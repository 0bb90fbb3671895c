"""Giving a process its observer and its callback: at its start, and anew after a fork."""

from __future__ import annotations

import gc
import os
import pkgutil
from pathlib import Path
from types import FunctionType
from typing import Any

import torch

from trainsweep.hook import patches
from trainsweep.hook.forks import never_free
from trainsweep.hook.imports import when_imported
from trainsweep.hook.link import HookConfig, Link
from trainsweep.hook.observer import Observer

_CALLBACKS = {  # each is imported only when it is wanted, since some need more than torch
    "watch": "trainsweep.hook.real_runs:WatchCallback",
    "train": "trainsweep.hook.real_runs:TrainCallback",
    "describe": "trainsweep.hook.trials:DescribeCallback",
    "time": "trainsweep.hook.trials:TimingCallback",
    "check": "trainsweep.hook.check:CheckCallback",
    "profile": "trainsweep.hook.profile:ProfileCallback",
}


def install(link: Link, config: HookConfig) -> Observer:
    _begin(link, config)
    os.register_at_fork(after_in_child=lambda: _begin(link, patches.observer.config))
    patches.patch_torch()
    patches.observer.callback.after_import()
    when_imported("torch._dynamo", _hide_from_compiler)
    if config.options.get("parks") and "RANK" not in os.environ:
        from trainsweep.hook.parking import Parker
        from trainsweep.hook.profile import note_where_modules_are_built

        note_where_modules_are_built()  # for a profile that is forked later
        patches.observer.parker = Parker(link, _become)
        patches.observer.parker.park()
    return patches.observer


def _begin(link: Link, config: HookConfig) -> None:
    patches.report_to(observer := Observer(link, config))
    never_free(observer)  # a forked child replaces it
    observer.callback = pkgutil.resolve_name(_CALLBACKS[config.purpose])(observer)


def _become(config: HookConfig, peak_bytes: int) -> None:
    """Make this fork of a parked script a trial. The observer keeps all that it has seen."""
    observer = patches.observer
    os.environ.update(config.options["variables"])
    if config.purpose == "time":  # or a collection under the clock would pay for copying pages
        gc.collect()
    if config.seed != observer.config.seed:  # so that it begins at another sample
        torch.default_generator.manual_seed(config.seed or 0)
    observer.config, observer.earlier_peak_bytes = config, peak_bytes
    observer.callback = pkgutil.resolve_name(_CALLBACKS[config.purpose])(observer)
    patches.time_copies_if_profiled()
    if config.purpose == "check":  # whose module is imported only now
        when_imported("torch._dynamo", _hide_from_compiler)


def _hide_from_compiler(dynamo: Any) -> None:
    """Keep torch.compile from compiling the hook's functions, where it meets them in a program."""
    folder = str(Path(__file__).parent)
    for item in gc.get_objects():
        if type(item) is FunctionType and item.__code__.co_filename.startswith(folder):
            dynamo.eval_frame.skip_code(item.__code__)
