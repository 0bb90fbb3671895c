"""The one door through which workloads load, built in or the user's own."""

import importlib.util
import inspect
import random
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from trainsweep.errors import InputError, choices_hint
from trainsweep.plan.settings import Settings
from trainsweep.plan.workloads import WorkloadRef
from trainsweep.training.workload import Workload

_SUPPLIED = ("data", "settings", "device")


def build_workload(
    ref: WorkloadRef, *, settings: Settings, data: str | None, device: torch.device, seed: int
) -> Workload:
    seed_everything(seed)  # the file's top level may draw numbers too
    function = find_function(ref)
    parameters = inspect.signature(function).parameters
    if data is not None and "data" not in parameters:
        raise InputError(
            f"{ref.name} cannot use a data path: its function has no `data` argument."
            " Add one, or drop the path."
        )
    check_arguments(ref, list(settings.args))
    arguments: dict[str, Any] = {"settings": settings, "device": device}
    if data is not None:
        arguments["data"] = Path(data)
    arguments = {k: v for k, v in arguments.items() if k in parameters} | dict(settings.args)
    for name, parameter in parameters.items():
        if name not in arguments and _is_named(parameter) and parameter.default is parameter.empty:
            remedy = "Give --data PATH" if name == "data" else f"Set args.{name} under [baseline]"
            raise InputError(f"{ref.name} needs `{name}`. {remedy}, or give it a default.")
    seed_everything(seed)
    workload = function(**arguments)
    if not isinstance(workload, Workload):
        raise InputError(
            f"{Path(ref.file).name}: {ref.function}() returned {type(workload).__name__}."
            " Make it return a trainsweep.Workload."
        )
    return workload


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)  # noqa: NPY002 - users' data sets draw from the global generator
    torch.manual_seed(seed)


def supplied_arguments(ref: WorkloadRef) -> list[str]:
    return [name for name in _SUPPLIED if name in inspect.signature(find_function(ref)).parameters]


def argument_defaults(ref: WorkloadRef) -> dict[str, Any]:
    """The function's own keyword arguments that have a default which a scenario could spell."""
    return {
        name: parameter.default
        for name, parameter in inspect.signature(find_function(ref)).parameters.items()
        if name not in _SUPPLIED and type(parameter.default) in (bool, int, float, str)
    }


def check_arguments(ref: WorkloadRef, names: list[str]) -> None:
    parameters = inspect.signature(find_function(ref)).parameters.values()
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    known = [f"args.{p.name}" for p in parameters if _is_named(p) and p.name not in _SUPPLIED]
    for name in names:
        if name in _SUPPLIED or not (takes_any or f"args.{name}" in known):
            hint = choices_hint(f"args.{name}", known) if known else "It takes none."
            raise InputError(f"args.{name} is not an argument of {ref.name}. {hint}")


def find_function(ref: WorkloadRef) -> Callable[..., Any]:
    function = getattr(_import(Path(ref.file)), ref.function, None)
    if not callable(function):
        problem = "there is no function" if function is None else "this is not a function:"
        raise InputError(
            f"{Path(ref.file).name}: {problem} `{ref.function}`. Define `def {ref.function}():`,"
            " returning a trainsweep.Workload, or name another as FILE.py:FUNCTION."
        )
    return function  # type: ignore[no-any-return]


def _is_named(parameter: inspect.Parameter) -> bool:
    return parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)


def _import(file: Path) -> ModuleType:
    """Import as `python FILE` would: its folder comes first, so that its siblings import too.

    The module keeps its own name where that is free, so that spawned workers can unpickle from it.
    """
    name = file.stem
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(file):
            return sys.modules[name]
        name += "_workload"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None
    assert spec.loader is not None
    sys.path.insert(0, str(file.parent))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
