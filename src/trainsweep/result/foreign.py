"""Files that pytest-benchmark wrote for other projects, from version 2.5 on."""

import json
from collections import Counter
from pathlib import PurePath
from typing import Any

from trainsweep.result.fields import Malformed, get, is_time, time_of
from trainsweep.result.records import CaseResult, Result


def parse_foreign(document: dict[str, Any], file: str) -> Result:
    entries = get(document, "benchmarks", list)
    if not entries:
        raise Malformed("it holds no benchmarks")
    names = Counter(get(entry, "name", str) for entry in entries)
    cases = [
        _case(entry, entry["name"] if names[entry["name"]] == 1 else get(entry, "fullname", str))
        for entry in entries
    ]
    if len({case.id for case in cases}) < len(cases):
        raise Malformed("it holds a benchmark twice")
    info = get(document, "machine_info", dict, {})
    cpu = info["cpu"] if isinstance(info.get("cpu"), dict) else {}
    commit = get(document, "commit_info", dict, {})
    known = commit.get("id") not in ("unversioned", "unknown")
    return Result(
        file=file,
        label=PurePath(file).stem,
        cases=tuple(cases),
        machine={
            "cpu": cpu.get("brand_raw") or cpu.get("brand") or None,
            "usable_cores": cpu.get("count"),
            "system": info.get("system"),
            "python": info.get("python_version"),
        },
        commit={key: commit.get(key) if known else None for key in ("id", "dirty", "time")},
        datetime=get(document, "datetime", str, "") or None,
        foreign=True,
    )


def _case(entry: dict[str, Any], name: str) -> CaseResult:
    """Read one benchmark from its stored statistics, since some files omit part of the rounds."""
    params = {
        f"params.{key}": value if isinstance(value, int | float | str | None) else json.dumps(value)
        for key, value in get(entry, "params", dict, {}).items()
    }
    stats = get(entry, "stats", dict, {})
    if not stats or stats.get("median") == 0:
        return CaseResult(id=name, settings=params, status="failed", reason="It has no timing.")
    median = time_of(stats.get("median"), name)
    quartiles = stats.get("q1"), stats.get("q3")
    return CaseResult(
        id=name,
        settings=params,
        seconds=median,
        trials=(median,),
        readings={"quartiles": quartiles} if all(map(is_time, quartiles)) else {},
    )
