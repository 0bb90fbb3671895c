"""What holds a case back, the evidence, and what to try next."""

import math
from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Any

from trainsweep.analysis.ranking import Ranking, changed, differences, training_of
from trainsweep.analysis.reliability import doubt_about
from trainsweep.analysis.statistics import Ratio, speedup, times
from trainsweep.optimizations.reuse_batch import CEILING
from trainsweep.plan.next_steps import KnownTraining, in_words, moves
from trainsweep.result.records import CaseResult

BUSY_PERCENT = 80
PROFILE = "`trainsweep profile`, which names the costliest lines"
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


def remedy(training: KnownTraining) -> str:
    """The first next step for its bottleneck, in words."""
    if training.bottleneck is None:
        return f"{' '.join(CEILING)}, which shows what the model could do without a loader"
    sleeps = training.bottleneck == "host" and not training.machine.get("gpu")
    if not sleeps and (found := moves(training, helping=training.bottleneck)):
        return in_words(found[0])
    return "cheaper samples, or a cheaper collate" if training.bottleneck == "input" else PROFILE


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
        names = "data_wait_share", "cpu_cores", "epoch_samples"
        known = KnownTraining(
            settings=case.settings,
            machine=machine,
            bottleneck=bottleneck_of(case, machine),
            readings={**case.readings, **{name: case.number(name) for name in names}},
            evidence=dict.fromkeys(case.readings.get("unfit_settings") or (), False),
            is_script=case.is_command,
            refused=_refused(ranking),
        )
        return f"Try {remedy(known)} (a rule of thumb)."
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
