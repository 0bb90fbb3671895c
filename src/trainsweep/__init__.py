"""Benchmark PyTorch training across a grid of settings.

The public API is `__all__`, here and in `trainsweep.inputs`. Other submodules are private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainsweep.analysis.table import load
    from trainsweep.plan.settings import Settings
    from trainsweep.training.trainer import Trainer
    from trainsweep.training.workload import Workload

__all__ = ["Settings", "Trainer", "Workload", "load"]

# Imported on first use, so that reading results needs no torch and training no pandas.
_HOMES = {
    "Settings": "plan.settings",
    "Trainer": "training.trainer",
    "Workload": "training.workload",
    "load": "analysis.table",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trainsweep' has no attribute {name!r}")
    return getattr(import_module(f"trainsweep.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
