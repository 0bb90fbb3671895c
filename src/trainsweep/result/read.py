"""Reading result files, and saying in one line what is wrong with a bad one."""

import contextlib
import gc
import json
import os
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from trainsweep.errors import InputError
from trainsweep.result import journal
from trainsweep.result.fields import (
    Malformed,
    checked_machine,
    checked_readings,
    checked_settings,
    get,
    time_of,
)
from trainsweep.result.foreign import parse_foreign
from trainsweep.result.limits import checked_limits
from trainsweep.result.records import FORMAT, CaseResult, Result
from trainsweep.textfile import read_text


def read_results(paths: Iterable[str | os.PathLike[str]]) -> list[Result]:
    with no_collection():
        return [read_result(file) for file in result_files(paths)]


@contextlib.contextmanager
def no_collection() -> Iterator[None]:
    """Results hold no cycles, and looking for some among them takes as long as reading them."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def read_baselines(path: str) -> list[Result]:
    """Read the gate's baseline. If there is none, the error says how to record one."""
    if not Path(path).exists():
        raise InputError(
            f"{path}: there is no such baseline. Record one on the code as it was, with"
            f" `trainsweep run SCENARIO --repeats 8 --out {shlex.quote(path)}`, or compare with a"
            " commit: `trainsweep gate --against origin/main SCENARIO`."
        )
    return read_results([path])


def result_files(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """Return the paths, with each folder replaced by the JSON files in it and below it."""
    files = []
    for path in map(Path, paths):
        if not path.is_dir():
            files.append(path)
            continue
        found = (file for file in path.rglob("[!.]*") if file.suffix.lower() == ".json")
        inside = sorted(file for file in found if file.is_file() and ".json.slurm" not in str(file))
        if not inside:
            unfinished = min(path.rglob(f"*{journal.SUFFIX}"), default=None)
            hint = f" To read the unfinished run, name {unfinished}." if unfinished else ""
            raise InputError(f"{path}: this folder holds no .json file.{hint}")
        files += inside
    return files


def read_result(path: Path) -> Result:
    return read_document(path)[1]


def read_document(path: Path) -> tuple[dict[str, Any], Result]:
    text = read_text(path, limit_mb=200)
    if not text.strip():
        raise InputError(f"{path}: it is empty.")
    try:
        if path.suffix == journal.SUFFIX:
            from trainsweep.result.build import build_result  # slow to import, and rarely needed

            document = build_result(journal.Journal.parse(path, text))
        else:
            document = json.loads(text, parse_constant=lambda _: None)
        return document, parse_result(document, str(path))
    except json.JSONDecodeError as error:
        cut = error.pos >= len(text.rstrip()) - 5 or error.msg.startswith("Unterminated")
        cause = "it is truncated" if cut and text.lstrip()[0] == "{" else "it is not JSON"
        raise InputError(f"{path}: {cause} (line {error.lineno}: {error.msg}).") from None
    except RecursionError:
        raise InputError(f"{path}: it is nested too deeply to parse.") from None
    except InputError:
        raise
    except (
        Malformed,
        LookupError,
        TypeError,
        AttributeError,
        ValueError,
        ArithmeticError,
    ) as error:
        # Python converts no more than 4,300 digits, and its advice is for programmers.
        cause = "a number in it is too long" if "string conversion" in str(error) else str(error)
        raise InputError(f"{path}: it is not a valid result: {cause:.300}.") from None


def parse_result(document: Any, file: str) -> Result:
    if not isinstance(document, dict) or not {"benchmarks", "trainsweep"} & set(document):
        raise Malformed('it has no "benchmarks" list')
    if "trainsweep" not in document:
        return parse_foreign(document, file)
    ours = get(document, "trainsweep", dict)
    version = get(ours, "format", int)
    if version > FORMAT:
        raise InputError(
            f"{file}: it has format {version}, and this release reads up to {FORMAT}."
            " Upgrade trainsweep."
        )
    cells = {get(e, "name", str): get(e, "cell", dict) for e in get(ours, "plan", list, [])}
    entries = [*get(document, "benchmarks", list), *get(ours, "not_ok", list, [])]
    scripts = {name for name, data in _tables(ours, "data").items() if data.get("kind") == "script"}
    cases = {case.id: case for case in (_own_case(entry, cells, scripts) for entry in entries)}
    if len(cases) < len(entries):
        raise Malformed("it holds a case twice")
    return Result(
        file=file,
        label=get(ours, "label", str),
        cases=tuple(cases[name] for name in cells | cases if name in cases),
        machine=checked_machine(get(ours, "machine", dict)),
        commit=get(document, "commit_info", dict, {}),
        datetime=get(document, "datetime", str, "") or None,
        run_id=get(ours, "run_id", str, "") or None,
        release=get(ours, "version", str, "") or None,
        partial=get(ours, "partial", bool, False),
        scenario=get(ours, "scenario", dict, {}),
        data=_tables(ours, "data"),
        code=get(ours, "code", dict, {}),
        limits=checked_limits(get(ours, "limits", dict, {})),
        baselines={
            name: checked_settings(own, name) for name, own in _tables(ours, "baselines").items()
        },
    )


def _own_case(entry: Any, cells: dict[str, Any], scripts: set[str]) -> CaseResult:
    name, params = get(entry, "name", str), get(entry, "params", dict)
    stats = None if "status" in entry else get(entry, "stats", dict)
    times = get(entry, "trials", list, []) if stats is None else get(stats, "data", list, [])
    return CaseResult(
        id=name,
        workload=get(params, "workload", str),
        settings=checked_settings({k: v for k, v in params.items() if k != "workload"}, name),
        status=get(entry, "status", str, "ok"),
        reason=get(entry, "reason", str, "") or None,
        seconds=None if stats is None else time_of(stats.get("median"), name),
        trials=tuple(time_of(time, name) for time in times),
        readings=checked_readings(get(entry, "extra_info", dict, {}), name),
        cell=cells.get(name, {}),
        is_command=params["workload"] in scripts,
    )


def _tables(parent: dict[str, Any], key: str) -> dict[str, Any]:
    tables = get(parent, key, dict, {})
    return {name: get(tables, name, dict) for name in tables}
