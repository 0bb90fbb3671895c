"""Keeping trials out of the user's experiment trackers."""

from __future__ import annotations

import functools
import inspect
import os
from pathlib import Path
from typing import Any

from trainsweep.hook.imports import when_imported

OF_THE_USERS_RUN = ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID", "MLFLOW_ACTIVE_MODEL_ID")
"""Variables that name what the scratch folder does not have."""
OFFLINE = dict.fromkeys(("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "TRANSFORMERS_OFFLINE"), "1")
"""With these, what is cached loads at once, and not after many tries."""


def variables(scratch: Path) -> dict[str, str]:
    """Variables that switch each tracker off, or point it at a scratch folder."""
    return {
        "WANDB_MODE": "disabled",
        "WANDB_DIR": str(scratch),
        "MLFLOW_TRACKING_URI": (scratch / "mlruns").as_uri(),  # which needs no SQLAlchemy
        "MLFLOW_REGISTRY_URI": (scratch / "mlruns").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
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
    when_imported(
        "trackio", lambda trackio: _force(trackio, "init", space_id=None, dataset_id=None)
    )
    when_imported("mlflow", _keep_mlflow_local)


def _keep_mlflow_local(mlflow: Any) -> None:
    mlflow.set_tracking_uri = mlflow.set_registry_uri = lambda uri: None
    own = os.environ["MLFLOW_TRACKING_URI"]
    _force(mlflow.MlflowClient, "__init__", tracking_uri=own, registry_uri=own)


def _force(holder: Any, name: str, **forced: Any) -> None:
    original = getattr(holder, name)

    @functools.wraps(original)
    def with_forced(*arguments: Any, **options: Any) -> Any:
        given = inspect.signature(original).bind_partial(*arguments, **options)
        named = {key: forced[key] for key in forced if key in given.signature.parameters}
        given.arguments.update(named)
        rest = {key: forced[key] for key in forced if key not in named and forced[key] is not None}
        return original(*given.args, **{**given.kwargs, **rest})

    setattr(holder, name, with_forced)
