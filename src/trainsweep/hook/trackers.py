"""Keeping trials out of the user's experiment trackers."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

from trainsweep.hook.imports import when_imported


def variables(scratch: Path) -> dict[str, str]:
    """Variables that switch each tracker off, or point it at a scratch folder."""
    return {
        "WANDB_MODE": "disabled",
        "WANDB_DIR": str(scratch),
        "MLFLOW_TRACKING_URI": f"sqlite:///{scratch}/mlflow.db",
        "MLFLOW_REGISTRY_URI": f"sqlite:///{scratch}/mlflow.db",
        "COMET_MODE": "offline",
        "COMET_START_ONLINE": "0",
        "COMET_OFFLINE_DIRECTORY": str(scratch),
        "NEPTUNE_MODE": "debug",
        "CLEARML_OFFLINE_MODE": "1",
        "CLEARML_CACHE_DIR": str(scratch),
        "SWANLAB_MODE": "disabled",
        "DVC_STUDIO_OFFLINE": "true",
        "TRACKIO_DIR": str(scratch),
    }


def keep_off() -> None:
    """Overrule the arguments with which a program could overrule those variables."""
    when_imported("wandb", lambda wandb: _force(wandb, "init", mode="disabled"))
    when_imported("swanlab", lambda swanlab: _force(swanlab, "init", mode="disabled"))
    when_imported("neptune", lambda neptune: _force(neptune, "init_run", mode="debug"))
    when_imported("comet_ml", lambda comet: _force(comet.Experiment, "__init__", disabled=True))
    when_imported("mlflow", lambda mlflow: setattr(mlflow, "set_tracking_uri", lambda uri: None))


def _force(holder: Any, name: str, **forced: Any) -> None:
    original = getattr(holder, name)

    @functools.wraps(original)
    def with_forced(*arguments: Any, **options: Any) -> Any:
        return original(*arguments, **{**options, **forced})

    setattr(holder, name, with_forced)
