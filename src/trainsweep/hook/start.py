"""The first thing that runs in a user's Python. The rest waits until the program imports torch."""

from __future__ import annotations

import os
import random
from pathlib import Path
from typing import Any

from trainsweep.hook.imports import when_imported
from trainsweep.hook.link import VARIABLE, HookConfig, Link, rank


def start() -> None:
    link = Link(Path(os.environ[VARIABLE]))
    config = link.config()
    link.send("python")
    if config.limits is not None:
        from trainsweep.hook import trackers
        from trainsweep.hook.guard import Guard
        from trainsweep.hook.limits import Limits

        Guard(Limits(**config.limits), config.mirror, link).install()
        trackers.keep_off()
    if config.redirect:
        from trainsweep.hook.redirect import redirect_imports

        redirect_imports(*config.redirect)
    if config.seed is not None:
        seed = (config.seed + rank()) % 2**32
        random.seed(seed)
        when_imported("numpy.random", lambda module: module.seed(seed))
        when_imported("torch", lambda torch: torch.manual_seed(seed))
    when_imported("torch", lambda torch: _attach(torch, link, config))
    from trainsweep.optimizations import OPTIMIZATIONS
    from trainsweep.optimizations.remover import WasteRemover

    for kind in (kind for kind in OPTIMIZATIONS if issubclass(kind, WasteRemover)):
        is_chosen = bool(config.settings.get(kind.setting))
        kind.before_script(is_chosen=is_chosen, is_real=config.purpose == "train")


def _attach(torch: Any, link: Link, config: HookConfig) -> None:
    link.send("torch")
    try:
        from trainsweep.hook.installing import install

        install(link, config)
    except Exception as error:
        link.send("fault", reason=f"torch {torch.__version__}: {type(error).__name__}: {error}")
