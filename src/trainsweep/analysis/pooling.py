"""Pooling result files that measured the same thing."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from typing import Any

from trainsweep.analysis.facts import TITLES, all_facts, differing_facts
from trainsweep.analysis.score import pooled_score, score_of
from trainsweep.analysis.scripts import file_names, told_apart
from trainsweep.analysis.statistics import speedup
from trainsweep.result.limits import pooled_limits
from trainsweep.result.readings import are_numbers, rates, reading_for
from trainsweep.result.records import CaseResult, Result

_DISAGREE = "The pooled files disagree by over 10%. Give the runs labels of their own."
_Group = tuple[dict[Any, Any], list[Result]]


def distinct_runs(results: Sequence[Result]) -> list[Result]:
    """Drop repeats of a run, so that a file given twice, or copied, counts once."""
    seen: dict[Any, Result] = {}
    finished = {(r.run_id, r.datetime, r.label) for r in results if r.run_id and not r.partial}
    for result in results:
        if result.partial and (result.run_id, result.datetime, result.label) in finished:
            continue  # a copy from before the run was resumed
        trials = tuple((case.id, case.trials) for case in result.cases)
        seen.setdefault((result.datetime, result.label, trials), result)
    return list(seen.values())


def columns(results: Sequence[Result]) -> list[Result]:
    """One result for each set of files with one label and the same facts.

    Where columns share a label, their `name` says what tells them apart.
    """
    groups: list[_Group] = []
    by_label: dict[str, list[_Group]] = defaultdict(list)
    for result in told_apart(distinct_runs(results)):
        found = {**all_facts(result), "suite": result.scenario.get("suite")}
        if found["torchvision"] is None and any(case.is_command for case in result.cases):
            del found["torchvision"]  # a script records it only if it imports it
        for known, members in by_label[result.label]:
            if all(known.get(key, value) == value for key, value in found.items()):
                known |= found
                members.append(result)
                break
        else:
            groups.append((found, [result]))
            by_label[result.label].append(groups[-1])
    return _named([members for _, members in groups])


def pool(results: Sequence[Result]) -> Result:
    """Combine the trials of several files into one result, as if one run had made them."""
    if len(results) == 1:
        return results[0]
    versions = defaultdict(list)
    for result in results:
        for case in result.cases:
            versions[case.id].append(case)
    return replace(
        results[0],
        cases=tuple(map(_pooled_case, versions.values())),
        partial=all(result.partial for result in results),
        pooled=len(results),
        pooled_score=pooled_score(list(map(score_of, results))),
        limits=pooled_limits([r.limits for r in sorted(results, key=lambda r: r.datetime or "")]),
        data={k: v for result in results for k, v in result.data.items()},
        code={k: v for result in results for k, v in result.code.items()},
        baselines={k: v for result in reversed(results) for k, v in result.baselines.items()},
    )


def _pooled_case(cases: Sequence[CaseResult]) -> CaseResult:
    bad = next((case for case in cases if case.status not in ("ok", "not_run")), None)
    good = [case for case in cases if case.status == "ok" and case.trials]
    if bad or len(good) < 2:
        return bad or (good or cases)[0]
    trials = tuple(time for case in good for time in case.trials)
    readings: dict[str, Any] = {}
    per_trial: dict[str, Sequence[Any]] = {}
    for name in dict.fromkeys(name for case in good for name in case.readings):
        figures = [case.readings.get(name) for case in good]
        reading = reading_for(name, figures)
        each = [value for case in good for value in case.each(name)]
        if reading.over_files:
            readings[name] = reading.over_files(figures)
        elif reading.over_trials:
            readings[name] = reading.over_trials(each)
        if are_numbers(figures):
            per_trial[name] = good[0].each(name) if name.endswith("_to_target") else each
    if spoilt := next((case for case in good if case.disturbed), None):
        readings |= {"disturbed": True, "disturbance": spoilt.disturbance}
        per_trial["disturbed"] = [flag for case in good for flag in case.disturbed_trials]
    readings |= rates(readings, median(trials))
    drift = (speedup(case.trials, good[0].trials) for case in good[1:])
    notes = list(dict.fromkeys(note for case in good for note in case.notes))
    if any(ratio.differs and not 0.9 < ratio.value < 1.1 for ratio in drift):
        notes.append(_DISAGREE)
    readings |= {"per_trial": per_trial, "notes": notes}
    return replace(good[0], trials=trials, seconds=median(trials), readings=readings)


def _named(pools: Sequence[Sequence[Result]]) -> list[Result]:
    by_label = defaultdict(list)
    for members in pools:
        by_label[members[0].label].append(members)
    telling = {label: iter(_details(group)) for label, group in by_label.items() if len(group) > 1}
    names: Counter[str] = Counter()
    named = []
    for result in map(pool, pools):
        name = result.label
        if name in telling:
            name += f" ({next(telling[name])})"
        names[name] += 1
        named.append(replace(result, column=name if names[name] == 1 else f"{name} {names[name]}"))
    return named


def _details(group: Sequence[Sequence[Result]]) -> list[str]:
    """Tell these results apart by the first fact that can, or else by their files' names."""
    for key, values in differing_facts(list(map(pool, group))).items():
        if key in TITLES and len(set(values) - {None}) == len(group):
            return [f"{TITLES[key]} {value}" for value in values]
    return list(map(file_names, group))
