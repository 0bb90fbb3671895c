"""Starts the hook in each Python that has this folder on its PYTHONPATH.

A fault here must never stop the program.
"""

import contextlib
import importlib.util
import os
import sys
from pathlib import Path


def _start_hook() -> None:
    """Load trainsweep by its path, so that the program sees none of the packages beside it."""
    file = Path(__file__).resolve().parents[2] / "__init__.py"
    spec = importlib.util.spec_from_file_location("trainsweep", file)
    if spec and spec.loader:
        package = sys.modules["trainsweep"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(package)
        importlib.import_module("trainsweep.hook.start").start()


def _run_hidden_sitecustomize() -> None:
    sys.path[:] = [entry for entry in sys.path if entry != str(Path(__file__).parent)]
    ours = sys.modules.pop("sitecustomize")
    try:
        importlib.import_module("sitecustomize")
    except ModuleNotFoundError:
        pass
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if __name__ == "sitecustomize":
    try:
        _run_hidden_sitecustomize()
    finally:
        if os.environ.get("TRAINSWEEP_HOOK"):
            with contextlib.suppress(Exception):
                _start_hook()
