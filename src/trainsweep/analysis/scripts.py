"""Telling apart different scripts that share a name, as many called main.py do."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from trainsweep.result.records import Result

_MOST_FILES = 3


def told_apart(results: Sequence[Result]) -> list[Result]:
    """Give each script its own name, as in `main (mnist)`, where one label has several by one.

    Other code on the same data is an edit of one script, which stays one workload.
    """
    holders = defaultdict(list)
    for index, result in enumerate(results):
        for workload in {str(case.workload) for case in result.cases if case.is_command}:
            holders[workload].append(index)
    renamed = list(results)
    for workload, indices in holders.items():
        scripts: list[list[int]] = []
        for index in indices:
            same = [
                s for s in scripts if any(_same(results[index], results[n], workload) for n in s)
            ]
            scripts = [s for s in scripts if s not in same]
            scripts.append(sorted([index, *(n for script in same for n in script)]))
        labels = [label for script in scripts for label in {results[n].label for n in script}]
        if len(set(labels)) == len(labels):
            continue
        names = [file_names([results[n] for n in script]) for script in scripts]
        for number, (script, name) in enumerate(zip(scripts, names, strict=True), start=1):
            new = f"{workload} ({name}{f' {number}' if names.count(name) > 1 else ''})"
            for n in script:
                renamed[n] = _renamed(renamed[n], workload, new)
    return renamed


def file_names(results: Sequence[Result]) -> str:
    """A name that stands for all of these results' files, and not for one of them."""
    stems = list(dict.fromkeys(PurePath(result.file).stem for result in results))
    if len(stems) > _MOST_FILES:
        return f"{stems[0]} + {len(stems) - 1} more files"
    return " + ".join(stems)


def _same(first: Result, second: Result, workload: str) -> bool:
    codes = first.code.get(workload), second.code.get(workload)
    return (
        not all(codes)
        or codes[0] == codes[1]
        or first.data.get(workload) == second.data.get(workload)
    )


def _renamed(result: Result, old: str, new: str) -> Result:
    def keyed(by_workload: Mapping[str, Any]) -> dict[str, Any]:
        return {new if name == old else name: value for name, value in by_workload.items()}

    cases = (
        replace(case, workload=new, id=new + case.id.removeprefix(old))
        if case.workload == old
        else case
        for case in result.cases
    )
    return replace(
        result,
        cases=tuple(cases),
        data=keyed(result.data),
        code=keyed(result.code),
        baselines=keyed(result.baselines),
    )
