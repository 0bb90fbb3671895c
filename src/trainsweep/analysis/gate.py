"""The regression gate: a verdict for each case, with the error rate held over the whole suite."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median

from trainsweep.analysis.causes import Cause
from trainsweep.analysis.counts import CountChange, count_changes
from trainsweep.analysis.evidence import (
    GATED,
    SIDES,
    Evidence,
    interleaved_evidence,
    stored_evidence,
    values_of,
)
from trainsweep.analysis.facts import TITLES, differing_facts
from trainsweep.analysis.gaps import sample_of
from trainsweep.analysis.pairing import (
    Pair,
    moved_baselines,
    pair_cases,
    require_comparable,
    require_other_runs,
)
from trainsweep.analysis.pooling import distinct_runs, pool
from trainsweep.analysis.ranking import differences
from trainsweep.analysis.verdict import (
    SUITE_ALPHA,
    Judgement,
    Sides,
    alpha_at,
    by_threshold,
    change_in,
    equally_noisy,
    judge,
)
from trainsweep.errors import InputError
from trainsweep.plan.thresholds import COUNT_THRESHOLDS, matches, read_gate, thresholds_for
from trainsweep.result.records import CaseResult, Result

FAILING = ("regressed", "missing")
_LEAST_FILES_BESIDE_ONE = 5  # fewer leave the t-test too few degrees of freedom


@dataclass(frozen=True, kw_only=True)
class Rules:
    threshold: float | None = None
    allow: Sequence[str] = ()
    allow_missing: Sequence[str] = ()
    sequential: bool = False
    """The sides take turns until a verdict is clear, so each count gets a share of the error."""


@dataclass(frozen=True)
class CaseVerdict:
    before: CaseResult | None
    after: CaseResult | None
    verdict: str
    """A reading's verdict, or `missing`, `allowed missing`, `new` or `not measured`."""
    readings: Mapping[str, Judgement] = field(default_factory=dict)
    disturbed: bool = False
    """Whether it is unclear because others disturbed its trials."""
    remarks: Sequence[str] = ()
    """Sentences on its disturbed and stalled trials."""
    counts: Mapping[str, CountChange] = field(default_factory=dict)
    """Those that changed."""
    causes: Sequence[Cause] = ()
    tested: bool = False
    """Whether its time, or a count with a threshold, was put to a test that could have failed."""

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

    @property
    def judged_nothing(self) -> bool:
        return not self.count(*FAILING) and not any(finding.tested for finding in self.findings)

    def exit_status(self, *, strict: bool) -> int:
        if self.count(*FAILING):
            return 1
        return 3 if self.judged_nothing or (strict and self.count("unclear")) else 0


def gate(baselines: Sequence[Result], candidates: Sequence[Result], rules: Rules) -> Gate:
    require_comparable([*baselines, *candidates], rules.allow)
    if not rules.sequential:
        require_other_runs(baselines, candidates)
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
    tests = sum(bool(values_of(case, name)) for case, _ in pairs if case for name in GATED)

    def gather(before: CaseResult | None, after: CaseResult | None) -> Evidence | None:
        if before is None or after is None or before.seconds is None or after.seconds is None:
            return None
        if rules.sequential:
            return interleaved_evidence(before, after)
        olds, news = (
            [file[case.id] for file in side if case.id in file]
            for case, side in zip((before, after), files, strict=True)
        )
        return stored_evidence(olds, news, by_file=by_file)

    gathered = [gather(*pair) for pair in pairs]
    usable = [evidence.readings for evidence in gathered if evidence and not evidence.disturbed]
    alike = {name: equally_noisy(r[name] for r in usable if name in r) for name in GATED}
    method = _Method(SUITE_ALPHA / tests, alike, by_file, foreign, rules.sequential)
    findings = [
        method.finding((before, after), evidence, thresholds_for(after.id, table, rules.threshold))
        if evidence and after
        else CaseVerdict(before, after, _absence((before, after), rules))
        for (before, after), evidence in zip(pairs, gathered, strict=True)
    ]
    notes = [*_method_notes(sides, by_file, foreign, rules), *_change_notes(old, new)]
    notes += [
        f"The {side}'s files differ among themselves in: {', '.join(mixed)}."
        for side, results in zip(SIDES, sides, strict=True)
        if len(results) > 1 and (mixed := [t for t in _changes(results) if t != TITLES["commit"]])
    ]
    for case in old.cases:
        held = [sum(case.id in file for file in side) for side in files]
        if held[0] == len(files[0]) and 0 < held[1] < len(files[1]):
            notes.append(
                f"{case.id} is in only {held[1]} of the candidate's {len(files[1])} files."
            )
    notes += [
        f"--allow-missing {pattern} matches no case."
        for pattern in rules.allow_missing
        if not any(matches(pattern, case.id) for case in (*old.cases, *new.cases))
    ]
    return Gate(findings, "file" if by_file else "trial", notes, not rules.sequential)


@dataclass(frozen=True)
class _Method:
    """How each reading of one suite is tested."""

    alpha: float
    alike: Mapping[str, bool]
    """For each reading, whether the suite's two sides are equally noisy."""
    by_file: bool
    foreign: bool
    sequential: bool

    def finding(self, pair: Pair, evidence: Evidence, limits: Mapping[str, float]) -> CaseVerdict:
        readings = {
            name: self._judge(name, sides, limits[GATED[name]])
            for name, sides in evidence.readings.items()
        }
        remarks = [evidence.remark] if evidence.remark else []
        before, after = pair
        assert before is not None
        assert after is not None
        if unlike := len({case.readings.get("timed") == "steps" for case in (before, after)}) > 1:
            remarks.append(
                "One side's figure counts validation and checkpoints, and the other's does not."
                " Measure both with --whole-epochs."
            )
        if evidence.disturbed or unlike:
            readings = {
                name: Judgement("unclear", j.change, j.threshold)
                if name != "peak_memory_bytes" or j.verdict != "unchanged"
                else j
                for name, j in readings.items()
            }
        else:
            remarks += self._stalls(evidence.readings["seconds"])
        counts = count_changes(before, after, limits)
        verdict = "regressed" if any(c.fails for c in counts.values()) else _overall(readings)
        time = readings.get("seconds")
        tested = time is not None and (time.verdict != "unclear" or time.detectable is not None)
        tested |= any(
            key in limits and None not in (before.number(name), after.number(name))
            for key, name in COUNT_THRESHOLDS.items()
        )
        return CaseVerdict(
            *pair, verdict, readings, evidence.disturbed, remarks, counts, tested=tested
        )

    def _judge(self, name: str, sides: Sides, threshold: float) -> Judgement:
        fewest, most = sorted(map(len, sides))
        exact = self.foreign or name == "peak_memory_bytes"
        if exact and most == 1:
            return by_threshold(change_in(sides), threshold)
        # A lone trial may be a stall. A file's median is safe from one.
        if most == 1 or (fewest == 1 and not exact and not self.by_file):
            return Judgement("unclear", change_in(sides), threshold)
        alpha = self.alpha * (alpha_at(fewest) if self.sequential else 1)
        return judge(sides, threshold, alpha, alike=self.alike[name], paired=self.sequential)

    def _stalls(self, times: Sides) -> list[str]:
        return [
            f"A {'file' if self.by_file else 'trial'} of the {side} stalled, at"
            f" {values[place] / median(values):.1f} times the median, and the test left it out."
            for side, values in zip(SIDES, times, strict=True)
            for place in sample_of(values).stalls
        ]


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


def _changes(results: Sequence[Result]) -> dict[str, list[str | None]]:
    """The facts that differ, by their titles. The workload's code is what is being tested."""
    differing = differing_facts(results).items()
    return {TITLES.get(k, k): values for k, values in differing if not k.startswith("code of")}


def _change_notes(old: Result, new: Result) -> list[str]:
    notes = [
        f"{title} changed from {was or 'none'} to {now or 'none'}."
        for title, (was, now) in _changes([old, new]).items()
    ]
    for name in moved_baselines(old, new):
        was, now = old.baselines[name], new.baselines[name]
        notes.append(
            f"The baseline of {name} changed from [{differences(was, now)}] to"
            f" [{differences(now, was)}], so its cases are paired by their place in the scenario."
        )
    return notes
