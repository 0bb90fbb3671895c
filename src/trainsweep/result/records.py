"""A result in memory."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from trainsweep.plan.axes import ARG_PREFIX
from trainsweep.result.limits import Score

FORMAT = 1
FAILURES = ("failed", "timeout")


@dataclass(frozen=True, kw_only=True)
class CaseResult:
    id: str
    workload: str | None = None
    """None in a file that trainsweep did not write."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    status: str = "ok"
    reason: str | None = None
    seconds: float | None = None
    """The median time for one sample."""
    trials: tuple[float, ...] = ()
    """One time for each process. A foreign file's rounds share a process, so count as one."""
    readings: Mapping[str, Any] = field(default_factory=dict)
    cell: Mapping[str, Any] = field(default_factory=dict)
    is_command: bool = False
    """Whether it is a user's own script, whose `args` are settings like any other."""

    @property
    def rate(self) -> float | None:
        return 1 / self.seconds if self.seconds else None

    @property
    def unit(self) -> str | None:
        """What its rate counts: `sample`, `token` or `step`. None in another project's file."""
        if self.workload is None:
            return None
        unit = self.readings.get("unit")
        return unit if isinstance(unit, str) and unit else "sample"

    @cached_property
    def args(self) -> tuple[tuple[str, Any], ...]:
        """The arguments that make it another workload."""
        own = () if self.is_command else self.settings.items()
        return tuple((k, v) for k, v in own if k.startswith(ARG_PREFIX))

    @property
    def known_settings(self) -> Mapping[str, Any]:
        """Its settings, without a script's batch size where that was neither seen nor set."""
        unseen = self.is_command and not self.number("batch_size_used")
        placeholder = self.seconds or self.settings.get("batch_size") == 1
        if unseen and placeholder and "batch_size" not in self.cell:
            return {key: value for key, value in self.settings.items() if key != "batch_size"}
        return self.settings

    @property
    def notes(self) -> list[str]:
        notes = self.readings.get("notes")
        return [str(note) for note in notes] if self.workload and isinstance(notes, list) else []

    @property
    def checked(self) -> bool | None:
        """Whether its batches and first updates agreed with the baseline's, if that is known."""
        known = self.readings.get("checked") if self.workload else None
        return known if type(known) is bool else None

    @property
    def is_sound(self) -> bool:
        """False if it trains otherwise than the baseline, or missed a target score."""
        misses = self.readings.get("scores") and self.number("seconds_to_target") is None
        return self.checked is not False and not misses

    @cached_property
    def disturbed(self) -> bool | None:
        """Whether others took enough of its cores or its GPU to move the figure, if known."""
        if "disturbed" not in self.readings:  # such a file does not say whether they were idle
            return True if self.number("other_gpu_processes") else None
        known = self.readings["disturbed"] if self.workload else None
        return known if type(known) is bool else None

    @property
    def disturbance(self) -> str:
        """What disturbed it, as a clause."""
        return str(self.readings.get("disturbance") or "another process used its GPU")

    @property
    def disturbed_trials(self) -> list[bool]:
        """For each trial, whether it is known to have been disturbed."""
        varied = self.readings.get("per_trial")
        each = varied.get("disturbed") if isinstance(varied, dict) else None
        if isinstance(each, list) and len(each) == len(self.trials):
            return [value is True for value in each]
        return [bool(self.disturbed)] * len(self.trials)

    def each(self, name: str) -> list[float | None]:
        """A numeric reading for each trial."""
        varied = self.readings.get("per_trial")
        values = varied.get(name) if isinstance(varied, dict) else None
        if not self.workload or not isinstance(values, list):
            return [self.number(name)] * len(self.trials)
        return [value if type(value) in (int, float) else None for value in values]

    def number(self, name: str) -> float | None:
        """A numeric reading, or None where it is missing."""
        value = self.readings.get(name)
        return value if self.workload and type(value) in (int, float) else None


@dataclass(frozen=True, kw_only=True)
class Result:
    file: str
    label: str
    cases: tuple[CaseResult, ...]
    machine: Mapping[str, Any]
    commit: Mapping[str, Any]
    datetime: str | None
    run_id: str | None = None
    release: str | None = None
    """The version of trainsweep that measured it."""
    foreign: bool = False
    """Written by pytest-benchmark for some other project."""
    partial: bool = False
    pooled: int = 1
    """How many files were pooled into it."""
    column: str | None = None
    """A heading that tells it from other results with the same label."""
    scenario: Mapping[str, Any] = field(default_factory=dict)
    data: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    code: Mapping[str, Any] = field(default_factory=dict)
    baselines: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Each workload's baseline settings, whether or not that case was measured."""
    limits: Mapping[str, Any] = field(default_factory=dict)
    pooled_score: Score | None = None

    @property
    def name(self) -> str:
        return self.column or self.label

    def price(self, prices: Mapping[str, float]) -> float | None:
        return prices.get(self.name, prices.get(self.label))

    def baseline_of(self, case: CaseResult) -> CaseResult | None:
        """The case with the baseline's settings, the same workload and the same arguments."""
        return self._baseline_cases.get((case.workload, case.args))

    @cached_property
    def _baseline_cases(self) -> dict[tuple[str | None, Any], CaseResult]:
        def is_baseline(case: CaseResult, baseline: Mapping[str, Any]) -> bool:
            axes = (k for k in baseline if case.is_command or not k.startswith(ARG_PREFIX))
            return all(case.settings.get(key) == baseline[key] for key in axes)

        return {
            (case.workload, case.args): case
            for case in self.cases
            if (baseline := self.baselines.get(str(case.workload))) and is_baseline(case, baseline)
        }
