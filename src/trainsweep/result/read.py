"""Reading result files, and saying in one line what is wrong with a bad one."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trainsweep.errors import InputError
from trainsweep.plan.settings import DEFAULTS
from trainsweep.result import journal
from trainsweep.result.records import FORMAT, CaseResult, Result
from trainsweep.textfile import read_text


class _Malformed(Exception):
    pass


def read_results(paths: Iterable[str | os.PathLike[str]]) -> list[Result]:
    return [read_result(Path(path)) for path in paths]


def read_result(path: Path) -> Result:
    text = read_text(path, limit_mb=200)
    if not text.strip():
        raise InputError(f"{path}: it is empty.")
    try:
        if path.suffix == journal.SUFFIX:
            from trainsweep.result.build import build_result  # slow to import, and rarely needed

            return parse_result(build_result(journal.Journal.parse(path, text)), str(path))
        return parse_result(json.loads(text, parse_constant=lambda _: None), str(path))
    except json.JSONDecodeError as error:
        cut = error.pos >= len(text.rstrip()) - 5 or error.msg.startswith("Unterminated")
        cause = "it is truncated" if cut and text.lstrip()[0] == "{" else "it is not JSON"
        raise InputError(f"{path}: {cause} (line {error.lineno}: {error.msg}).") from None
    except RecursionError:
        raise InputError(f"{path}: it is nested too deeply to parse.") from None
    except (_Malformed, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path}: it is not a valid result: {error}.") from None


def parse_result(document: Any, file: str) -> Result:
    if not isinstance(document, dict) or not {"benchmarks", "trainsweep"} & set(document):
        raise _Malformed('it has no "benchmarks" list')
    ours = _get(document, "trainsweep", dict)
    version = _get(ours, "format", int)
    if version > FORMAT:
        raise InputError(
            f"{file}: it has format {version}, and this release reads up to {FORMAT}."
            " Upgrade trainsweep."
        )
    cells = {_get(e, "name", str): _get(e, "cell", dict) for e in _get(ours, "plan", list, [])}
    entries = [*_get(document, "benchmarks", list), *_get(ours, "not_ok", list, [])]
    cases = {case.id: case for case in (_own_case(entry, cells) for entry in entries)}
    if len(cases) < len(entries):
        raise _Malformed("it holds a case twice")
    return Result(
        file=file,
        label=_get(ours, "label", str),
        cases=tuple(cases[name] for name in cells | cases if name in cases),
        machine=_get(ours, "machine", dict),
        commit=_get(document, "commit_info", dict, {}),
        datetime=_get(document, "datetime", str, "") or None,
        run_id=_get(ours, "run_id", str, "") or None,
        partial=_get(ours, "partial", bool, False),
        scenario=_get(ours, "scenario", dict, {}),
        data=_tables(ours, "data"),
        baselines=_tables(ours, "baselines"),
    )


def _own_case(entry: Any, cells: dict[str, Any]) -> CaseResult:
    name, params = _get(entry, "name", str), _get(entry, "params", dict)
    if not all(isinstance(value, int | float | str) for value in params.values()):
        raise _Malformed(f"the settings of {name} are not plain values")
    stats = None if "status" in entry else _get(entry, "stats", dict)
    times = _get(entry, "trials", list, []) if stats is None else _get(stats, "data", list, [])
    return CaseResult(
        id=name,
        workload=_get(params, "workload", str),
        settings=DEFAULTS | {key: value for key, value in params.items() if key != "workload"},
        status=_get(entry, "status", str, "ok"),
        reason=_get(entry, "reason", str, "") or None,
        seconds=None if stats is None else _time(stats.get("median"), name),
        trials=tuple(_time(time, name) for time in times),
        readings=_get(entry, "extra_info", dict, {}),
        cell=cells.get(name, {}),
    )


def _time(value: Any, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 1e-30 < value < 1e30:
        raise _Malformed(f"{name} has the time {json.dumps(value)[:40]}")
    return float(value)


def _tables(parent: dict[str, Any], key: str) -> dict[str, Any]:
    tables = _get(parent, key, dict, {})
    return {name: _get(tables, name, dict) for name in tables}


def _get(parent: Any, key: str, kind: type, default: Any = None) -> Any:
    """A field of the given type. With a default, it may be absent or null."""
    if not isinstance(parent, dict):
        raise _Malformed(f'where "{key}" belongs, there is no object')
    value = parent.get(key)
    if value is None and default is not None:
        return default
    if not isinstance(value, kind):
        raise _Malformed(f'"{key}" is {"missing" if value is None else "of the wrong type"}')
    return value
