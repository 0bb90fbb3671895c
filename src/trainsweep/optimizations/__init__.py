"""One module for each setting: when it applies, applying it, reading it back, and its edit.

They run in the process that plans a run, and in a script's own Python, which may be 3.9. So they
import torch and `runtime/` only inside the methods that run beside the model.
"""

from __future__ import annotations

from pkgutil import resolve_name

from trainsweep.optimizations.base import Optimization

_IN_ORDER = (  # that of trying them, where the bottleneck does not decide it
    "drop_leftovers:DropLeftovers",
    "trim_padding:TrimPadding",
    "cache_frozen:CacheFrozen",
    "data_on:DataOn",
    "cache_samples:CacheSamples",
    "num_workers:NumWorkers",
    "transform_on:TransformOn",
    "persistent_workers:PersistentWorkers",
    "prefetch_factor:PrefetchFactor",
    "cuda_graph:CudaGraph",
    "sleep_on_sync:SleepOnSync",
    "pin_memory:PinMemory",
    "fused_optimizer:FusedOptimizer",
    "amp:Amp",
    "tf32:Tf32",
    "channels_last:ChannelsLast",
    "cudnn_benchmark:CudnnBenchmark",
    "parallel:Parallel",
    "parallel:Devices",
    "flush_denormal:FlushDenormal",
    "compile:Compile",
    "accumulation_steps:AccumulationSteps",
    "batch_size:BatchSize",
    "reuse_batch:ReuseBatch",
)
OPTIMIZATIONS: list[type[Optimization]] = [resolve_name(f"{__name__}.{n}") for n in _IN_ORDER]
BY_SETTING = {kind.setting: kind for kind in OPTIMIZATIONS}
