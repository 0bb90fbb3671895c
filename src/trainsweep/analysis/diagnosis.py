"""What holds a case back, the evidence, and what to try next."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trainsweep.analysis.ranking import Ranking, changed, differences, training_of
from trainsweep.analysis.statistics import Ratio, speedup, times
from trainsweep.result.records import CaseResult

BUSY_PERCENT = 80
_WAITING_SHARE = 0.25
_RIVALS = 30


@dataclass(frozen=True)
class Diagnosis:
    bottleneck: str | None
    """`input`, `host`, `device`, or None where the readings cannot tell."""
    evidence: str
    idle_gpu: bool = False

    @property
    def wants_advice(self) -> bool:
        return self.idle_gpu or self.bottleneck == "input"


def diagnose(
    *, on_gpu: bool, utilization: float | None, wait_share: float | None, cores: float | None = None
) -> Diagnosis:
    waiting = "the wait for data was not read"
    if wait_share is not None:
        only = "only " if 0.005 < wait_share < 0.15 else ""
        waiting = f"{only}{wait_share:.0%} of the time goes to waiting for data"
    starved = wait_share is not None and wait_share >= _WAITING_SHARE
    if not on_gpu and wait_share is not None and not starved and cores is not None and cores < 0.5:
        return Diagnosis("host", f"only {cores:.2f} cores work, and {waiting}")
    if not on_gpu:
        return Diagnosis(None if wait_share is None else "input" if starved else "device", waiting)
    if utilization is None:
        return Diagnosis(
            "input" if starved else None, f"GPU utilisation was not read, and {waiting}"
        )
    evidence = f"the GPU is {math.floor(utilization)}% busy, and {waiting}"
    if utilization >= BUSY_PERCENT:
        return Diagnosis("device", evidence)
    if wait_share is None:
        return Diagnosis(None, evidence, idle_gpu=True)
    # A card that is nearly busy enough idles little, and a short wait can explain most of that.
    starved = starved or wait_share >= (1 - utilization / 100) / 2
    return Diagnosis("input" if starved else "host", evidence, idle_gpu=True)


def diagnose_case(case: CaseResult, machine: Mapping[str, Any]) -> Diagnosis | None:
    if case.workload is None or case.status != "ok":
        return None
    return diagnose(
        on_gpu=bool(machine.get("gpu")),
        utilization=case.number("gpu_utilization"),
        wait_share=case.number("data_wait_share"),
        cores=case.number("cpu_cores"),
    )


def remedy(bottleneck: str | None, settings: Mapping[str, Any], machine: Mapping[str, Any]) -> str:
    """The usual next step, for want of a measured one."""
    on_gpu, cores = bool(machine.get("gpu")), machine.get("usable_cores")
    workers = settings.get("num_workers", 0)
    if bottleneck == "input":
        if settings.get("data_on") == "device":
            return "a cheaper collate, since the data is already on the device"
        spare = cores - 1 if isinstance(cores, int) else 4
        if not workers:
            return f"num_workers={max(min(spare, 8), 2)}"
        more = "more workers" if isinstance(workers, int) and workers < spare else "cheaper samples"
        return f"data_on=device with transform_on=device if the data fits, or else {more}"
    if bottleneck == "host" and not on_gpu:
        return "a profiler on the step, which sleeps or waits for something other than its loader"
    if bottleneck == "host":
        if settings.get("parallel") == "dp":
            return "one GPU, or parallel=ddp: DataParallel copies the model in every step"
        if settings.get("data_on") != "device" and not settings.get("pin_memory"):
            return "data_on=device or pin_memory, then fused_optimizer with cuda_graph"
        return (
            "a larger batch_size"
            if settings.get("cuda_graph")
            else "fused_optimizer with cuda_graph"
        )
    if bottleneck == "device":
        if settings.get("amp", "off") == "off":
            return "amp=bf16 with channels_last, which changes precision"
        return "a larger batch_size" if settings.get("compile") and on_gpu else "compile"
    return "reuse_batch, which shows what the model could do without a loader"


def advice(case: CaseResult, ranking: Ranking, machine: Mapping[str, Any]) -> str:
    """Cites the measured case that gains the most for each setting changed, if there is one."""
    training = training_of(case)
    alike = ranking.by_training[training][:_RIVALS] if training else []
    gains = [
        (peer, speedup(peer.trials, case.trials)) for peer in alike if peer.trials and case.trials
    ]
    gains = [(peer, ratio) for peer, ratio in gains if _is_gain(ratio)]
    if not gains:
        diagnosis = diagnose_case(case, machine)
        step = remedy(diagnosis.bottleneck if diagnosis else None, case.settings, machine)
        return f"Try {step} (a rule of thumb)."
    nearest, ratio = max(
        gains,
        key=lambda g: math.log(g[1].value) / max(len(changed(g[0].settings, case.settings)), 1),
    )
    unsure = ", from one trial" * (ratio.p_value is None)
    words = differences(nearest.settings, case.settings)
    text = f"Try {words}: measured {times(ratio.value)} as fast{unsure}."
    most = gains[0][1].value
    if most < 1.1 * ratio.value:
        return text
    return f"{text} The best case that trains the same is {times(most)}."


def _is_gain(ratio: Ratio) -> bool:
    return ratio.value > (1.25 if ratio.p_value is None else 1 if ratio.differs else math.inf)
