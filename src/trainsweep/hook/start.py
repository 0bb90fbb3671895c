"""The first thing that runs in a user's Python. The rest waits until the program imports torch."""

from __future__ import annotations

import os
import random
from pathlib import Path
from typing import Any

from trainsweep.hook.imports import when_imported
from trainsweep.hook.link import VARIABLE, Link, Orders


def start() -> None:
    link = Link(Path(os.environ[VARIABLE]))
    orders = link.orders()
    link.send("python")
    if orders.writable is not None:
        from trainsweep.hook import trackers
        from trainsweep.hook.guard import Guard

        Guard(orders.writable, orders.mirror, link).install()
        trackers.keep_off()
    if orders.redirect:
        from trainsweep.hook.redirect import redirect_imports

        redirect_imports(*orders.redirect)
    if orders.seed is not None:
        seed = (orders.seed + int(os.environ.get("RANK") or 0)) % 2**32
        random.seed(seed)
        when_imported("numpy.random", lambda module: module.seed(seed))
        when_imported("torch", lambda torch: torch.manual_seed(seed))
    when_imported("torch", lambda torch: _attach(torch, link, orders))


def _attach(torch: Any, link: Link, orders: Orders) -> None:
    link.send("torch")
    try:
        from trainsweep.hook.patches import install

        install(link, orders)
    except Exception as error:
        link.send("fault", reason=f"torch {torch.__version__}: {type(error).__name__}: {error}")
