"""The table of settings. Each field of `Settings` is one entry, in the order that case ids use."""

import os
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from trainsweep.errors import InputError, choices_hint
from trainsweep.plan.axes import (
    ARG_PREFIX,
    NUMBERS,
    Axis,
    Change,
    Reader,
    argument,
    checked,
    flag,
    one_of,
    whole_number,
)
from trainsweep.plan.toml import flatten, read_toml

Flat = Mapping[str, Any]
"""Settings by name, with `args.NAME` for each argument."""
_SCENARIO_KEYS = (
    "workload",
    "command",
    *NUMBERS,
    "whole_epochs",
    "data",
    "allow_write",
    "allow_network",
    "baseline",
    "grid",
    "gate",
)
_SPEED, _PRECISION, _LEARNING = Change.SPEED, Change.PRECISION, Change.LEARNING


def _axis(default: Any, read: Reader, changes: Change, help: str, **rules: Any) -> Any:
    return field(default=default, metadata={"axis": Axis(read, changes, help, **rules)})


def _switch(changes: Change, help: str, **rules: Any) -> Any:
    return _axis(False, flag, changes, help, **rules)


def _no_loader(values: Flat) -> bool:
    return bool(values["reuse_batch"] or values["data_on"] == "device")


def _no_workers(values: Flat) -> bool:
    return _no_loader(values) or values["num_workers"] == 0


_LOADER: dict[str, Any] = {"idle_if": _no_loader, "feeds": True}
_WORKERS: dict[str, Any] = {"idle_if": _no_workers, "feeds": True}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """One value for each setting. A wrong value raises `ValueError`, with the valid choices."""

    batch_size: int | Literal["max"] = _axis(
        1, whole_number(1, "max"), _LEARNING, "samples in one forward pass, over all devices"
    )
    accumulation_steps: int = _axis(1, whole_number(1), _LEARNING, "forward passes in one update")
    num_workers: int = _axis(
        0, whole_number(0, most=1024), _SPEED, "processes that load data", **_LOADER
    )
    prefetch_factor: int = _axis(
        2, whole_number(1), _SPEED, "batches that each worker keeps ready", **_WORKERS
    )
    pin_memory: bool = _switch(_SPEED, "copy batches without waiting", **_LOADER)
    persistent_workers: bool = _switch(_SPEED, "keep workers between epochs", **_WORKERS)
    transform_on: Literal["cpu", "device"] = _axis(
        "cpu",
        one_of("cpu", "device"),
        _SPEED,
        "transform each sample, or each batch on the device",
        feeds=True,
    )
    data_on: Literal["cpu", "device"] = _axis(
        "cpu",
        one_of("cpu", "device"),
        _SPEED,
        "use a loader, or keep the whole data set on the device",
        idle_if=lambda values: values["reuse_batch"],
        feeds=True,
    )
    amp: Literal["off", "fp16", "bf16"] = _axis(
        "off", one_of("off", "fp16", "bf16"), _PRECISION, "mixed precision"
    )
    tf32: bool = _switch(_PRECISION, "TF32 for matrix products")
    channels_last: bool = _switch(_SPEED, "the memory layout that suits convolutions")
    cudnn_benchmark: bool = _switch(_SPEED, "search for the fastest convolution kernels")
    fused_optimizer: bool = _switch(_SPEED, "update all weights in one kernel")
    compile: bool = _switch(_SPEED, "torch.compile the model and loss")
    cuda_graph: bool = _switch(_SPEED, "record the step once, and replay it")
    sleep_on_sync: bool = _switch(_SPEED, "sleep while waiting for the GPU")
    flush_denormal: bool = _switch(_PRECISION, "take the tiniest floats as zero, on a CPU")
    trim_padding: bool = _switch(_SPEED, "cut each batch to its longest row")
    cache_samples: bool = _switch(
        _SPEED,
        "keep the fixed part of the data pipeline",
        idle_if=lambda values: _no_loader(values) or values["transform_on"] == "device",
        feeds=True,
    )
    cache_frozen: bool = _switch(_SPEED, "keep the outputs of a frozen part of the model")
    drop_leftovers: bool = _switch(_SPEED, "debugging switches and per-step clean-ups do nothing")
    parallel: Literal["none", "dp", "ddp"] = _axis(
        "none", one_of("none", "dp", "ddp"), _SPEED, "how to use several GPUs"
    )
    devices: int | Literal["all"] = _axis(
        "all",
        whole_number(1, "all"),
        _SPEED,
        "how many devices `parallel` uses",
        idle_if=lambda values: values["parallel"] == "none",
    )
    reuse_batch: bool = _switch(Change.UNRANKED, "one batch again and again, as a ceiling")
    args: Mapping[str, Any] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        for key, axis in AXES.items():
            object.__setattr__(self, key, checked(axis.read, getattr(self, key), key))
        args = {k: checked(argument, v, ARG_PREFIX + k) for k, v in sorted(self.args.items())}
        object.__setattr__(self, "args", args)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Settings":
        """Read the `[baseline]` table of a scenario file. Other settings keep their defaults."""
        return from_flat(read_baseline(read_toml(Path(path)), str(path)))


def _entry(declared: Field[Any]) -> Axis:
    if not isinstance(axis := declared.metadata.get("axis"), Axis):
        raise TypeError(f"Declare the setting {declared.name} with _axis or _switch.")
    return axis


AXES = {f.name: _entry(f) for f in fields(Settings) if f.name != "args"}
DEFAULTS = {key: getattr(Settings, key) for key in AXES}


def to_flat(settings: Settings) -> dict[str, Any]:
    """Return a dict of every setting by name, then `args.NAME` for each argument."""
    axes = {key: getattr(settings, key) for key in AXES}
    return axes | {ARG_PREFIX + name: value for name, value in settings.args.items()}


def from_flat(values: Flat) -> Settings:
    args = {k.removeprefix(ARG_PREFIX): v for k, v in values.items() if k.startswith(ARG_PREFIX)}
    return Settings(**{k: v for k, v in values.items() if not k.startswith(ARG_PREFIX)}, args=args)


def effective(settings: Settings) -> Settings:
    """Return `settings` with each one that has no effect reset to its default."""
    return from_flat(without_idle(to_flat(settings)))


def without_idle(values: Flat) -> dict[str, Any]:
    return {**values, **{key: DEFAULTS[key] for key in idle_axes(values)}}


def idle_axes(values: Flat) -> list[str]:
    """The settings that the others leave without effect."""
    return [key for key in AXES if is_idle(key, values)]


def is_idle(key: str, values: Flat) -> bool:
    axis = AXES.get(key)
    return bool(axis and axis.idle_if and axis.idle_if(values))


def axes_that_change(change: Change) -> list[str]:
    return [key for key, axis in AXES.items() if axis.changes is change]


def reader_for(key: str, where: str) -> Reader:
    if key.startswith(ARG_PREFIX) and key.removeprefix(ARG_PREFIX).isidentifier():
        return argument
    if key in NUMBERS or key in ("data", "whole_epochs"):
        raise InputError(f"{where} is not a setting. It goes at the top of a scenario file.")
    if key not in AXES:
        raise InputError(f"{where} is not a setting. {choices_hint(key, [*AXES, 'args.NAME'])}")
    return AXES[key].read


def read_baseline(document: dict[str, Any], file: str) -> dict[str, Any]:
    """A key that is misplaced or misspelt is refused, or its settings would silently not apply."""
    for key in document:
        if key not in _SCENARIO_KEYS:
            raise InputError(
                f"{file}: {key} is not a scenario key. {choices_hint(key, _SCENARIO_KEYS)}"
                " Settings go under [baseline] or [[grid]]."
            )
    baseline = {}
    for key, value in flatten(document.get("baseline", {}), f"{file}: baseline").items():
        where = f"{file}: baseline.{key}"
        read = reader_for(key, where)
        if isinstance(value, list):
            raise InputError(f"{where} is a list, but a baseline is one case. Move it to a grid.")
        baseline[key] = checked(read, value, where)
    return baseline
