"""How a workload is trained: one value for each axis."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from trainsweep.plan.axes import ARG_PREFIX, AXES, argument, checked
from trainsweep.plan.scenario_file import read_baseline, read_toml


@dataclass(frozen=True, kw_only=True)
class Settings:
    """One value for each axis. A wrong value raises `ValueError`, with the valid choices."""

    batch_size: int | Literal["max"] = 1
    accumulation_steps: int = 1
    num_workers: int = 0
    prefetch_factor: int = 2
    pin_memory: bool = False
    persistent_workers: bool = False
    transform_on: Literal["cpu", "device"] = "cpu"
    data_on: Literal["cpu", "device"] = "cpu"
    amp: Literal["off", "fp16", "bf16"] = "off"
    tf32: bool = False
    channels_last: bool = False
    cudnn_benchmark: bool = False
    fused_optimizer: bool = False
    compile: bool = False
    cuda_graph: bool = False
    sleep_on_sync: bool = False
    parallel: Literal["none", "dp", "ddp"] = "none"
    devices: int | Literal["all"] = "all"
    reuse_batch: bool = False
    args: Mapping[str, Any] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        for key, read in AXES.items():
            object.__setattr__(self, key, checked(read, getattr(self, key), key))
        args = {k: checked(argument, v, ARG_PREFIX + k) for k, v in sorted(self.args.items())}
        object.__setattr__(self, "args", args)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Settings":
        """The `[baseline]` table of a scenario file, over the defaults."""
        return from_flat(read_baseline(read_toml(Path(path)), str(path)))


DEFAULTS = {key: getattr(Settings, key) for key in AXES}


def to_flat(settings: Settings) -> dict[str, Any]:
    """Every axis by name, then `args.NAME` for each argument."""
    axes = {key: getattr(settings, key) for key in AXES}
    return axes | {ARG_PREFIX + name: value for name, value in settings.args.items()}


def from_flat(values: Mapping[str, Any]) -> Settings:
    args = {k.removeprefix(ARG_PREFIX): v for k, v in values.items() if k.startswith(ARG_PREFIX)}
    return Settings(**{k: v for k, v in values.items() if not k.startswith(ARG_PREFIX)}, args=args)


def effective(settings: Settings) -> Settings:
    """The same training, with each setting that has no effect reset to its default."""
    return replace(settings, **{key: DEFAULTS[key] for key in idle_axes(to_flat(settings))})


def idle_axes(values: Mapping[str, Any]) -> list[str]:
    """The axes that other settings leave without effect."""
    idle = ["data_on"] if values["reuse_batch"] else []
    if values["reuse_batch"] or values["data_on"] == "device":
        idle += ["num_workers", "pin_memory"]
    if idle or values["num_workers"] == 0:
        idle += ["prefetch_factor", "persistent_workers"]
    return [*idle, "devices"] if values["parallel"] == "none" else idle
