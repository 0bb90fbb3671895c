"""Pooling result files that measured the same thing, and naming what differs between others."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath
from statistics import median
from typing import Any

from trainsweep.analysis.statistics import speedup
from trainsweep.result.readings import are_numbers, rates, reading_for
from trainsweep.result.records import CaseResult, Result

_MACHINE_FACTS = {
    "gpu": "GPU",
    "gpu_count": "GPUs",
    "nodes": "Nodes",
    "cpu": "CPU",
    "usable_cores": "Cores",
    "driver": "Driver",
    "cuda": "CUDA",
    "cudnn": "cuDNN",
    "torch": "torch",
    "torchvision": "torchvision",
    "python": "Python",
    "system": "System",
}
TITLES = _MACHINE_FACTS | {"commit": "Commit"}
_DISAGREE = "The pooled files disagree by over 10%. Give the runs labels of their own."
_Group = tuple[dict[str, str | None], list[Result]]


def facts(result: Result) -> dict[str, str | None]:
    """What a figure depends on besides its case. Workloads add `data of` and `code of` NAME."""
    cards = result.machine.get("gpus")
    machine = {**result.machine, "gpu_count": len(cards) if isinstance(cards, list) else None}
    found = {key: None if machine.get(key) is None else str(machine[key]) for key in _MACHINE_FACTS}
    commit = result.commit.get("id")
    dirty = "+changes" if result.commit.get("dirty") else ""
    found["commit"] = f"{str(commit)[:10]}{dirty}" if commit else None
    for workload, data in result.data.items():
        found[f"data of {workload}"] = ", ".join(
            str(data[key]) for key in ("kind", "size", "fingerprint") if data.get(key) is not None
        )
    return found | {f"code of {name}": str(code) for name, code in result.code.items() if code}


def differing_facts(results: Sequence[Result]) -> dict[str, list[str | None]]:
    """The facts that differ, with each result's value. A fact that a result lacks is ignored."""
    each = [facts(result) for result in results]
    return {
        key: [found.get(key) for found in each]
        for key in dict.fromkeys(key for found in each for key in found)
        if len({found[key] for found in each if key in found}) > 1
    }


def distinct_runs(results: Sequence[Result]) -> list[Result]:
    """Drop repeats of a run, so that a file given twice, or copied, counts once."""
    seen: dict[Any, Result] = {}
    for result in results:
        trials = tuple((case.id, case.trials) for case in result.cases)
        seen.setdefault((result.datetime, result.label, trials), result)
    return list(seen.values())


def columns(results: Sequence[Result]) -> list[Result]:
    """One result for each set of files with one label, machine, software, commit, code and data.

    Where columns share a label, their `name` says what tells them apart.
    """
    groups: list[_Group] = []
    by_label: dict[str, list[_Group]] = defaultdict(list)
    for result in distinct_runs(results):
        found = facts(result)
        for known, members in by_label[result.label]:
            if all(known.get(key, value) == value for key, value in found.items()):
                known |= found
                members.append(result)
                break
        else:
            groups.append((found, [result]))
            by_label[result.label].append(groups[-1])
    return _named([pool(members) for _, members in groups])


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
    readings, per_trial = {}, {}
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
    readings |= rates(readings, median(trials))
    drift = (speedup(case.trials, good[0].trials) for case in good[1:])
    notes = list(dict.fromkeys(note for case in good for note in case.notes))
    if any(ratio.differs and not 0.9 < ratio.value < 1.1 for ratio in drift):
        notes.append(_DISAGREE)
    readings |= {"per_trial": per_trial, "notes": notes}
    return replace(good[0], trials=trials, seconds=median(trials), readings=readings)


def _named(results: list[Result]) -> list[Result]:
    by_label = defaultdict(list)
    for result in results:
        by_label[result.label].append(result)
    telling = {label: _telling_fact(group) for label, group in by_label.items()}
    names: Counter[str] = Counter()
    named = []
    for result in results:
        name = result.label
        if len(by_label[name]) > 1:
            key = telling[name]
            detail = f"{TITLES[key]} {facts(result)[key]}" if key else PurePath(result.file).stem
            name += f" ({detail})"
        names[name] += 1
        named.append(replace(result, column=name if names[name] == 1 else f"{name} {names[name]}"))
    return named


def _telling_fact(group: Sequence[Result]) -> str | None:
    """The first fact whose value tells all of these results apart."""
    for key, values in differing_facts(group).items():
        if key in TITLES and len(set(values) - {None}) == len(group):
            return key
    return None
