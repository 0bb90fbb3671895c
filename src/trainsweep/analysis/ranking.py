"""One result's cases, ranked apart by what they change: speed alone, precision, or the learning."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from trainsweep.analysis.memo import once_for_each
from trainsweep.analysis.statistics import Ratio, significant_after_fdr, speedup
from trainsweep.plan.axes import ARG_PREFIX, Change
from trainsweep.plan.cases import spell
from trainsweep.plan.settings import AXES, DEFAULTS, axes_that_change, is_idle
from trainsweep.result.records import CaseResult, Result

WORTHWHILE_GAIN = 1.25
_PRECISION_AXES = axes_that_change(Change.PRECISION)
_LEAST_FIRST = list(Change)
_FAR_SLOWER = 0.5  # than the baseline: a disturbance is unlikely to hide a gain behind that


class Training(NamedTuple):
    """A precision and an effective batch. Only throughputs with equal ones can be compared."""

    precision: str
    effective_batch: int | None

    def __str__(self) -> str:
        return f"{self.precision}, batch {self.effective_batch or 'unknown'}"


@dataclass(frozen=True)
class Row:
    case: CaseResult
    words: str
    """How its settings differ from the baseline's."""
    change: Change
    speedup: Ratio | None
    """None without a measured baseline."""
    differs: bool
    """Whether it differs from the baseline by more than the noise."""
    is_baseline: bool

    @property
    def is_sure_gain(self) -> bool:
        return bool(self.differs and self.speedup and self.speedup.value > 1)


@dataclass(frozen=True)
class Ranking:
    """The ranked cases of one workload with one set of arguments, and one unit."""

    title: str
    unit: str
    """What its rates count."""
    baseline_settings: Mapping[str, Any]
    rows: list[Row]
    """The measured cases, fastest first."""
    unmeasured: list[Row]

    @property
    def baseline(self) -> Row | None:
        return next((row for row in self.rows if row.is_baseline), None)

    @property
    def baseline_words(self) -> str:
        return differences(self.baseline_settings) or "the defaults"

    @cached_property
    def numbered(self) -> list[Row]:
        """The rows in the order of the table, whose numbers plots and notes refer to."""
        return [row for change in Change for row in self.section(change)]

    @cached_property
    def places(self) -> dict[str, str]:
        """Each measured case's number in the table, as in `#3`, by its id."""
        return {row.case.id: f"#{n}" for n, row in enumerate(self.numbered, start=1)}

    @cached_property
    def by_training(self) -> Mapping[Training | None, list[CaseResult]]:
        """The measured cases that train alike, fastest first."""
        groups = defaultdict(list)
        for row in self.rows:
            groups[training_of(row.case)].append(row.case)
        return groups

    def section(self, change: Change) -> list[Row]:
        return [row for row in self.rows if row.change is change]

    def leader(self, change: Change) -> Row | None:
        """The section's fastest case that surely beats the baseline."""
        return next((r for r in self.section(change) if r.case.is_sound and r.is_sure_gain), None)

    def tied_with(self, leader: Row) -> list[Row]:
        """The other cases of the leader's section that it does not surely beat."""
        others = (r for r in self.section(leader.change) if r is not leader and not r.is_baseline)
        sound = (row for row in others if row.case.is_sound)
        rivals = [row for row in sound if len(row.case.trials) > 1 and not row.case.disturbed]
        leads = [speedup(leader.case.trials, row.case.trials, paired=True) for row in rivals]
        pairs = zip(rivals, leads, strict=True)
        return [row for row, lead in pairs if lead.value <= 1 or not lead.differs]

    def undecided(self, change: Change) -> list[Row]:
        """The section's cases that may be much faster than the baseline, for all this run shows."""
        return [
            row
            for row in self.section(change)
            if row.speedup and not row.is_baseline and not row.differs
            if row.case.checked is not False
            if (row.speedup.high or 0) > WORTHWHILE_GAIN
            or (row.case.disturbed and row.speedup.value > _FAR_SLOWER)
            or (self.baseline and self.baseline.case.disturbed)
        ]


@once_for_each
def rank(result: Result) -> list[Ranking]:
    groups = defaultdict(list)
    for case in result.cases:
        if case.workload is not None:
            groups[case.workload, case.args].append(case)
    rankings = []
    for cases in groups.values():
        by_unit = _by_unit(cases, result.baseline_of(cases[0]))
        for unit, alike in by_unit.items():
            title = title_of(alike[0]) + (f", counted in {unit}s" if len(by_unit) > 1 else "")
            rankings.append(_ranking(result, title, unit, alike))
    return rankings


def _by_unit(
    cases: Sequence[CaseResult], baseline: CaseResult | None
) -> dict[str, list[CaseResult]]:
    """Split cases by their unit, the baseline's first. Those without a figure join the first."""
    first = next((case for case in (baseline, *cases) if case and case.seconds), cases[0])
    groups: dict[str, list[CaseResult]] = {str(first.unit): []}
    for case in cases:
        groups.setdefault(str((case if case.seconds else first).unit), []).append(case)
    return groups


def ratio_of(case: CaseResult, reference: CaseResult, *, paired: bool = False) -> Ratio:
    """The case's speed against the reference's. Its noise is unknown if either was disturbed."""
    ratio = speedup(case.trials, reference.trials, paired=paired)
    # A disturbance can make any ratio, however steady the trials.
    return Ratio(ratio.value) if case.disturbed or reference.disturbed else ratio


def _ranking(result: Result, title: str, unit: str, cases: Sequence[CaseResult]) -> Ranking:
    settings, own = baseline_settings(result, cases[0]), result.baseline_of(cases[0])
    baseline = next((case for case in cases if case is own), None)
    ratios = {
        case.id: ratio_of(case, baseline, paired=True)
        for case in cases
        if baseline and case is not baseline and _has_trials(case) and _has_trials(baseline)
    }
    differs = dict(zip(ratios, significant_after_fdr(list(ratios.values())), strict=True))
    rows = [
        Row(
            case=case,
            words="baseline" if case is baseline else differences(case.settings, settings),
            change=change_of(case, settings),
            speedup=Ratio(1.0) if case is baseline else ratios.get(case.id),
            differs=differs.get(case.id, False),
            is_baseline=case is baseline,
        )
        for case in cases
    ]
    return Ranking(
        title=title,
        unit=unit,
        baseline_settings=settings,
        rows=sorted((r for r in rows if r.case.seconds), key=lambda row: row.case.seconds or 0),
        unmeasured=[row for row in rows if not row.case.seconds],
    )


def _has_trials(case: CaseResult) -> bool:
    return case.status == "ok" and bool(case.trials)


def change_of(case: CaseResult, baseline: Mapping[str, Any]) -> Change:
    """The section of the ranking that the case belongs in."""
    if case.settings["reuse_batch"] or (
        case.readings.get("overhead_only") and changed(case.settings, baseline)
    ):
        return Change.UNRANKED
    return largest_change(case, baseline)


def largest_change(case: CaseResult, baseline: Mapping[str, Any]) -> Change:
    """What the case changes against the baseline, by its settings and by what its check found."""
    keys = {key for key, value in case.settings.items() if baseline.get(key, value) != value}
    # A setting from a later release could change anything.
    arguments = {key for key in keys if key.startswith(ARG_PREFIX)}
    found = {AXES[k].changes if k in AXES else Change.UNRANKED for k in keys - arguments}
    if case.is_command and arguments:  # a script's flag may do anything
        found.add(Change.LEARNING)
    # Each replica normalises by the statistics of its own part of the batch.
    splits_statistics = case.readings.get("batch_norm") and keys & {"parallel", "devices"}
    repeats_samples = case.readings.get("repeats_samples") and "num_workers" in keys
    if splits_statistics or repeats_samples or case.checked is False:
        found.add(Change.LEARNING)
    return max(found, key=_LEAST_FIRST.index, default=Change.SPEED)


def changed(settings: Mapping[str, Any], reference: Mapping[str, Any]) -> dict[str, Any]:
    """The axes that differ, without those that another setting has left without effect."""
    return {
        key: value
        for key, value in settings.items()
        if value != reference.get(key) and not is_idle(key, settings)
        if key in reference or not key.startswith(ARG_PREFIX)
    }


def differences(settings: Mapping[str, Any], reference: Mapping[str, Any] = DEFAULTS) -> str:
    return ", ".join(spell(key, value) for key, value in changed(settings, reference).items())


def baseline_settings(result: Result, case: CaseResult) -> dict[str, Any]:
    return DEFAULTS | dict(result.baselines.get(str(case.workload), {})) | dict(case.args)


@once_for_each
def title_of(case: CaseResult) -> str:
    return " ".join([str(case.workload), *(spell(key, value) for key, value in case.args)])


@once_for_each
def training_of(case: CaseResult) -> Training | None:
    """A case's precision and effective batch. None for a case that is not real training."""
    settings = case.settings
    if case.workload is None or settings["reuse_batch"] or case.readings.get("overhead_only"):
        return None
    if case.checked is False:  # it is not the training that its settings name
        return None
    size = case.number("batch_size_used") or ("" if case.is_command else settings["batch_size"])
    steps = settings["accumulation_steps"]
    known = not isinstance(size, str) and isinstance(steps, int)
    others = [k for k in _PRECISION_AXES if settings[k] != DEFAULTS[k]]
    words = [spell(key, settings[key]).upper() for key in others if key != "amp"]
    if case.is_command:
        words += [spell(k, v) for k, v in settings.items() if k.startswith(ARG_PREFIX)]
    amp = "fp32" if settings["amp"] == "off" else str(settings["amp"])
    return Training(" with ".join([amp, *words]), int(size * steps) if known else None)
