"""The regression gate: a verdict for each case, with the error rate held over the whole suite."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median

from trainsweep.analysis.pairing import Pair, moved_baselines, pair_cases, require_comparable
from trainsweep.analysis.pooling import TITLES, distinct_runs, facts, pool
from trainsweep.analysis.ranking import differences
from trainsweep.analysis.verdict import SUITE_ALPHA, Judgement, alpha_at, by_threshold, judge
from trainsweep.errors import InputError
from trainsweep.plan.thresholds import matches, read_gate, thresholds_for
from trainsweep.result.records import CaseResult, Result

# Each gated reading, and the key of its threshold.
GATED = {
    "seconds": "threshold",
    "peak_memory_bytes": "memory_threshold",
    "cpu_seconds_per_sample": "cpu_threshold",
}
FAILING = ("regressed", "missing")
_LEAST_FILES_BESIDE_ONE = 5  # fewer leave the t-test too few degrees of freedom


@dataclass(frozen=True, kw_only=True)
class Rules:
    threshold: float | None = None
    allow: Sequence[str] = ()
    allow_missing: Sequence[str] = ()
    sequential: bool = False
    """Trials are added until a verdict is clear, so each count gets a share of the error."""


@dataclass(frozen=True)
class CaseVerdict:
    before: CaseResult | None
    after: CaseResult | None
    verdict: str
    """A reading's verdict, or `missing`, `allowed missing`, `new` or `not measured`."""
    readings: Mapping[str, Judgement] = field(default_factory=dict)

    @property
    def id(self) -> str:
        before, after = self.before, self.after
        moved = before and after and after.cell and before.cell != after.cell
        case = after if moved else before or after
        assert case is not None
        return case.id


@dataclass(frozen=True)
class Gate:
    findings: list[CaseVerdict]
    unit: str
    """What counts as one piece of evidence: `trial` or `file`."""
    notes: list[str]
    stored: bool
    """Whether the baseline was recorded earlier, and so can go stale."""

    def count(self, *verdicts: str) -> int:
        return sum(finding.verdict in verdicts for finding in self.findings)

    def exit_status(self, *, strict: bool) -> int:
        return 1 if self.count(*FAILING) else 3 if strict and self.count("unclear") else 0


def gate(baselines: Sequence[Result], candidates: Sequence[Result], rules: Rules) -> Gate:
    require_comparable([*baselines, *candidates], rules.allow)
    sides = distinct_runs(baselines), distinct_runs(candidates)
    old, new = map(pool, sides)
    pairs = pair_cases(old, new)
    if not any(before and before.seconds and after for before, after in pairs):
        raise InputError(f"{old.file} measured no case that {new.file} has: nothing to compare.")
    fewest, most = sorted(map(len, sides))
    foreign = any(result.foreign for side in sides for result in side)
    by_file = foreign or fewest > 1 or most >= _LEAST_FILES_BESIDE_ONE
    files = [[{case.id: case for case in result.cases} for result in side] for side in sides]
    table = read_gate(new.scenario.get("gate") or {}, f"{new.file}: gate")
    # Every case of the baseline counts, so that no interval narrows when others drop out.
    tests = sum(bool(_values(case, name)) for case, _ in pairs if case for name in GATED)

    def evidence(case: CaseResult, side: int, name: str) -> list[float]:
        if not by_file:
            return _values(case, name)
        each = (_values(file[case.id], name) for file in files[side] if case.id in file)
        return [median(values) for values in each if values]

    findings = []
    for before, after in pairs:
        if before is None or after is None or before.seconds is None or after.seconds is None:
            findings.append(CaseVerdict(before, after, _absence((before, after), rules)))
            continue
        limits, readings = thresholds_for(after.id, table, rules.threshold), {}
        for name, key in GATED.items():
            values = evidence(before, 0, name), evidence(after, 1, name)
            if all(values):
                share = alpha_at(min(map(len, values))) if rules.sequential else 1
                exact = foreign or name == "peak_memory_bytes"
                readings[name] = _judge(*values, limits[key], SUITE_ALPHA / tests * share, exact)
        findings.append(CaseVerdict(before, after, _overall(readings), readings))
    notes = [*_method_notes(sides, by_file, foreign, rules), *_change_notes(old, new)]
    for case in old.cases:
        held = [sum(case.id in file for file in side) for side in files]
        if held[0] == len(files[0]) and 0 < held[1] < len(files[1]):
            notes.append(
                f"{case.id} is in only {held[1]} of the candidate's {len(files[1])} files."
            )
    if len(distinct_runs([*sides[0], *sides[1]])) < fewest + most and not rules.sequential:
        notes.append("The same run is on both sides, and cannot differ from itself.")
    notes += [
        f"--allow-missing {pattern} matches no case."
        for pattern in rules.allow_missing
        if not any(matches(pattern, case.id) for case in (*old.cases, *new.cases))
    ]
    return Gate(findings, "file" if by_file else "trial", notes, not rules.sequential)


def _values(case: CaseResult, name: str) -> list[float]:
    if case.seconds is None:
        return []
    if name == "seconds":
        return list(case.trials) or [case.seconds]
    return [value for value in case.each(name) if value and value > 0]


def _judge(
    before: list[float], after: list[float], threshold: float, alpha: float, exact: bool
) -> Judgement:
    """Judge one reading. With one value a side, an `exact` one is held to its threshold alone."""
    if len(before) + len(after) > 2:
        return judge(before, after, threshold, alpha)
    change = after[0] / before[0] - 1
    return by_threshold(change, threshold) if exact else Judgement("unclear", change, threshold)


def _overall(readings: Mapping[str, Judgement]) -> str:
    verdicts = {judgement.verdict for judgement in readings.values()}
    return next(v for v in ("regressed", "unclear", "improved", "unchanged") if v in verdicts)


def _absence(pair: Pair, rules: Rules) -> str:
    before, after = pair
    if before is None or before.seconds is None:
        return "new" if after and after.seconds else "not measured"
    names = [case.id for case in pair if case]
    allowed = any(matches(pattern, name) for pattern in rules.allow_missing for name in names)
    return "allowed missing" if allowed else "missing"


def _method_notes(
    sides: tuple[Sequence[Result], ...], by_file: bool, foreign: bool, rules: Rules
) -> list[str]:
    counts = [len(side) for side in sides]
    if rules.sequential:
        return []
    if foreign and counts == [1, 1]:
        return [
            "With one pytest-benchmark file a side the noise is unknown, so the gate fell back to"
            " the threshold on medians. Give several files a side to allow for noise."
        ]
    if by_file:
        return [f"Each file counts as one piece of evidence: {counts[0]} against {counts[1]}."]
    return [
        "The evidence is the trials within runs, so drift between runs is not covered. Give"
        " several files a side, or use --against."
    ]


def _change_notes(old: Result, new: Result) -> list[str]:
    before, after = facts(old), facts(new)
    notes = [
        f"{TITLES.get(key, key)} changed from {value or 'none'} to {after[key] or 'none'}."
        for key, value in before.items()
        if after.get(key, value) != value and not key.startswith("code of")
    ]
    for name in moved_baselines(old, new):
        was, now = old.baselines[name], new.baselines[name]
        notes.append(
            f"The baseline of {name} changed from [{differences(was, now)}] to"
            f" [{differences(now, was)}], so its cases are paired by their place in the scenario."
        )
    return notes
