"""What holds a case back, the evidence, and what to try next."""

import math
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

from trainsweep.analysis.ranking import Ranking, changed, differences, training_of
from trainsweep.analysis.reliability import doubt_about
from trainsweep.analysis.statistics import Ratio, speedup, times
from trainsweep.plan.settings import DEFAULTS, from_flat
from trainsweep.plan.support import Hardware, skip_reason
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
    on_gpu: bool = True

    @property
    def wants_advice(self) -> bool:
        return self.idle_gpu or self.bottleneck == "input"


def limit_word(bottleneck: str, *, on_gpu: bool) -> str:
    """What people are shown for a bottleneck. A machine without a GPU has no `device`."""
    return "compute" if bottleneck == "device" and not on_gpu else bottleneck


def diagnose(
    *, on_gpu: bool, utilization: float | None, wait_share: float | None, cores: float | None = None
) -> Diagnosis:
    waiting = "the wait for data was not read"
    if wait_share is not None:
        only = "only " if 0.005 < wait_share < 0.15 else ""
        waiting = f"{only}{wait_share:.0%} of the time goes to waiting for data"
    starved = wait_share is not None and wait_share >= _WAITING_SHARE
    if not on_gpu and wait_share is not None and not starved and cores is not None and cores < 0.5:
        return Diagnosis("host", f"only {cores:.2f} cores work, and {waiting}", on_gpu=False)
    if not on_gpu:
        bottleneck = None if wait_share is None else "input" if starved else "device"
        return Diagnosis(bottleneck, waiting, on_gpu=False)
    if utilization is None:
        evidence = f"GPU utilisation was not read, and {waiting}"
        return Diagnosis("input" if starved else None, evidence)
    evidence = f"the GPU is {math.floor(utilization)}% busy, and {waiting}"
    if utilization >= BUSY_PERCENT:
        return Diagnosis("device", evidence)
    if wait_share is None:
        return Diagnosis(None, evidence, idle_gpu=True)
    # A GPU that is nearly busy enough idles little, and a short wait can explain most of that.
    starved = starved or wait_share >= (1 - utilization / 100) / 2
    return Diagnosis("input" if starved else "host", evidence, idle_gpu=True)


def diagnose_case(case: CaseResult, machine: Mapping[str, Any]) -> Diagnosis | None:
    if case.workload is None or case.status != "ok":
        return None
    if doubt := doubt_about(case):
        return Diagnosis(None, doubt)
    return diagnose(
        on_gpu=bool(machine.get("gpu")),
        utilization=case.number("gpu_utilization"),
        wait_share=case.number("data_wait_share"),
        cores=case.number("cpu_cores"),
    )


def bottleneck_of(case: CaseResult, machine: Mapping[str, Any]) -> str | None:
    diagnosis = diagnose_case(case, machine)
    return diagnosis.bottleneck if diagnosis else None


def remedy(
    bottleneck: str | None,
    settings: Mapping[str, Any],
    machine: Mapping[str, Any],
    refused: Sequence[Set[tuple[str, Any]]] = (),
) -> str:
    """Suggest the first of the usual next steps that this machine would not skip.

    Each of `refused` holds settings with which this workload was already seen to be skipped.
    """
    gpus = max(len(machine.get("gpus") or ()), 1) if machine.get("gpu") else 0
    capability = int(float(machine.get("compute_capability") or 8))
    hardware = Hardware(gpus, capability, machine.get("nodes") or 1)
    own = {key: value for key, value in settings.items() if key in DEFAULTS}
    for words, changes in _steps(bottleneck, DEFAULTS | own, hardware, machine.get("usable_cores")):
        after = own | changes
        seen = any(items <= after.items() for items in refused)
        if not seen and not skip_reason(from_flat(after), hardware):
            return words
    return "a profiler on the step"


def _steps(
    bottleneck: str | None, settings: Mapping[str, Any], hardware: Hardware, cores: int | None
) -> Iterator[tuple[str, dict[str, Any]]]:
    """The usual next steps, best first: each in words, and as the settings that it changes."""
    workers, spare = settings["num_workers"], (cores or 5) - 1
    graph = {"fused_optimizer": True, "cuda_graph": True}
    if bottleneck is None:
        yield "reuse_batch, which shows what the model could do without a loader", {}
    elif bottleneck == "input" and settings["data_on"] == "device":
        yield "a cheaper collate, since the data is already on the device", {}
    elif bottleneck == "input":
        if not workers:
            yield f"num_workers={(count := max(min(spare, 8), 2))}", {"num_workers": count}
        more = "more workers" if 0 < workers < spare else "cheaper samples"
        words = f"data_on=device with transform_on=device if the data fits, or else {more}"
        yield words, {"data_on": "device", "transform_on": "device"}
        yield more, {}
    elif bottleneck == "host" and not hardware.gpus:
        why = "which sleeps or waits for something other than its loader"
        yield f"a profiler on the step, {why}", {}
    elif bottleneck == "host":
        if settings["parallel"] == "dp":
            why = "DataParallel copies the model in every step"
            ranks = {"parallel": "ddp", "devices": max(hardware.gpus * hardware.nodes, 2)}
            yield f"one GPU, or parallel=ddp: {why}", ranks
            yield f"parallel=none: {why}", {"parallel": "none"}
        if settings["data_on"] != "device" and not settings["pin_memory"]:
            for words, changes in (
                ("data_on=device or pin_memory", {"data_on": "device", "pin_memory": True}),
                ("data_on=device", {"data_on": "device"}),
                ("pin_memory", {"pin_memory": True}),
            ):
                if not settings["cuda_graph"]:
                    yield f"{words}, then fused_optimizer with cuda_graph", changes | graph
                yield words, changes
        if not settings["cuda_graph"]:
            yield "fused_optimizer with cuda_graph", graph
        if not settings["fused_optimizer"]:
            yield "fused_optimizer", {"fused_optimizer": True}
    else:
        for amp in ("bf16", "fp16") if settings["amp"] == "off" else ():
            both = {"amp": amp, "channels_last": True}
            yield f"amp={amp} with channels_last for convolutions, which changes precision", both
            yield f"amp={amp}, which changes precision", {"amp": amp}
        if not settings["compile"]:
            yield "compile", {"compile": True}
    yield "a larger batch_size", {}


def _refused(ranking: Ranking) -> list[Set[tuple[str, Any]]]:
    """For each skipped case, those of its settings that no measured case has.

    Then the changes of each case that was found to train differently.
    """
    ran = {item for row in ranking.rows for item in row.case.settings.items()}
    skipped = (row.case for row in ranking.unmeasured if row.case.status == "skipped")
    unlike = (row.case for row in ranking.rows if row.case.checked is False)
    return [
        *(items for case in skipped if (items := case.settings.items() - ran)),
        *(changed(case.settings, ranking.baseline_settings).items() for case in unlike),
    ]


def advice(case: CaseResult, ranking: Ranking, machine: Mapping[str, Any]) -> str:
    """Suggest the measured case that gains most per changed setting, or else a rule of thumb."""
    training = training_of(case)
    alike = ranking.by_training[training][:_RIVALS] if training else []
    gains = [(c, speedup(c.trials, case.trials)) for c in alike if c.trials and case.trials]
    gains = [(peer, ratio) for peer, ratio in gains if not peer.disturbed]
    gains = [(peer, ratio) for peer, ratio in gains if _is_gain(ratio)]
    if ranking.baseline and case is ranking.baseline.case:  # advise none that the table calls noise
        sure = {row.case.id for row in ranking.rows if row.differs}
        gains = [(peer, r) for peer, r in gains if r.p_value is None or peer.id in sure]
    if not gains:
        step = remedy(bottleneck_of(case, machine), case.settings, machine, _refused(ranking))
        return f"Try {step} (a rule of thumb)."
    nearest, ratio = max(
        gains,
        key=lambda g: math.log(g[1].value) / max(len(changed(g[0].settings, case.settings)), 1),
    )
    unsure = ", from one trial" if ratio.p_value is None else ""
    words = differences(nearest.settings, case.settings)
    text = f"Try {words}: measured {times(ratio.value)} as fast{unsure}."
    most = gains[0][1].value
    if most < 1.1 * ratio.value:
        return text
    return f"{text} The fastest case that trains the same is {times(most)}."


def _is_gain(ratio: Ratio) -> bool:
    return ratio.value > (1.25 if ratio.p_value is None else 1 if ratio.differs else math.inf)
