"""Pairing the baseline's cases with the candidate's, and checking that they can be compared."""

import itertools
from collections.abc import Collection, Sequence

from trainsweep.analysis.facts import TITLES, facts
from trainsweep.errors import InputError, choices_hint
from trainsweep.plan.axes import ARG_PREFIX
from trainsweep.plan.settings import Flat, without_idle
from trainsweep.result.records import CaseResult, Result

Pair = tuple[CaseResult | None, CaseResult | None]

# What --allow calls each field that makes two results incomparable.
FIELDS = {
    "gpu": ("gpu", "gpu_count", "nodes"),
    "cpu": ("cpu",),
    "cores": ("usable_cores",),
    "data": (),
}


def require_comparable(results: Sequence[Result], allowed: Collection[str]) -> None:
    for name in allowed:
        if name not in FIELDS:
            hint = choices_hint(name, FIELDS)
            raise InputError(f"--allow {name}: there is no such field. {hint}")
    seen: dict[str, tuple[str | None, Result]] = {}
    problems: dict[str, str] = {}
    for result in results:
        if result.partial:
            raise InputError(f"{result.file}: it is partial. Finish that run with --resume.")
        for key, value in facts(result).items():
            field = "data" if key.startswith("data of") else _field_of(key)
            if field is None or field in allowed or (result.foreign and value is None):
                continue
            first, holder = seen.setdefault(key, (value, result))
            if value != first:
                problems.setdefault(
                    field,
                    f"{TITLES.get(key, key)} is {first or 'none'} in {holder.file}, and"
                    f" {value or 'none'} in {result.file}.",
                )
    _require_one_unit_a_case(results)
    if problems:
        flags = " ".join(f"--allow {field}" for field in problems)
        raise InputError(
            f"these results cannot be compared. {' '.join(problems.values())} Record a new"
            f" baseline here, use --against, or pass {flags}."
        )


def _require_one_unit_a_case(results: Sequence[Result]) -> None:
    first: dict[str, tuple[Result, CaseResult]] = {}
    for result in results:
        for case in result.cases:
            if case.seconds:
                _require_same_unit(*first.setdefault(case.id, (result, case)), result, case)


def _require_same_unit(old: Result, before: CaseResult, new: Result, after: CaseResult) -> None:
    if before.seconds and after.seconds and len({before.unit, after.unit} - {None}) > 1:
        raise InputError(
            f"these results cannot be compared. {after.id} counts {before.unit}s in {old.file},"
            f" and {after.unit}s in {new.file}. No flag allows that: record a new baseline with"
            " the script as it is now."
        )


def require_other_runs(baselines: Sequence[Result], candidates: Sequence[Result]) -> None:
    for old, new in itertools.product(baselines, candidates):
        same = (old.run_id, old.datetime, old.cases) == (new.run_id, new.datetime, new.cases)
        if same and facts(old) == facts(new):
            raise InputError(
                f"the same run is on both sides ({old.file} and {new.file}), and cannot differ"
                " from itself. Measure the candidate anew, and keep it out of the baseline's files."
            )


def _field_of(key: str) -> str | None:
    return next((field for field, keys in FIELDS.items() if key in keys), None)


def pair_cases(baseline: Result, candidate: Result) -> list[Pair]:
    """Pair cases by id or, where only a workload's own baseline changed, by place in the grid."""
    moved = moved_baselines(baseline, candidate)
    old, new = ({case.id: case for case in side.cases} for side in (baseline, candidate))
    places = {_place(case): case for case in candidate.cases if case.workload in moved}
    pairs: list[Pair] = []
    for case in baseline.cases:
        twin = new.get(case.id)
        if case.workload in moved:
            # Its cell may now mean the same as an earlier one, which then ran in its place.
            settings = without_idle({**candidate.baselines[case.workload], **case.cell})
            same = (
                c for c in new.values() if (c.workload, c.settings) == (case.workload, settings)
            )
            twin = places.get(_place(case)) or next(same, None)
        if twin:
            _require_same_unit(baseline, case, candidate, twin)
        pairs.append((case, twin))
    paired = {twin.id for _, twin in pairs if twin}
    return pairs + [(old.get(name), case) for name, case in new.items() if name not in paired]


def moved_baselines(baseline: Result, candidate: Result) -> list[str]:
    if any(baseline.scenario.get(k) != candidate.scenario.get(k) for k in ("baseline", "grids")):
        return []
    return [
        name
        for name, settings in baseline.baselines.items()
        if _differ(settings, candidate.baselines.get(name, settings))
    ]


def _differ(first: Flat, second: Flat) -> bool:
    """Whether two baselines differ. A setting that only one release knows is no difference."""
    arguments = {key for key in (*first, *second) if key.startswith(ARG_PREFIX)}
    return any(first.get(k) != second.get(k) for k in arguments | (first.keys() & second.keys()))


def _place(case: CaseResult) -> tuple[str | None, str]:
    return case.workload, repr(sorted(case.cell.items()))
