"""The folder that a cluster run's jobs share: the request, the plan and each task's journal."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from trainsweep.result.files import strict_json, write_text
from trainsweep.result.header import RunHeader
from trainsweep.result.journal import SUFFIX, Journal, Trial
from trainsweep.run.request import Request

PLAN = "plan"
EDITED = "edited"
"""What a job writes if it finds other input than was planned."""
_SUFFIX = ".slurm"
_MOST_TASKS = 1000  # Slurm's default limit on an array


@dataclass(frozen=True)
class SharedPlan:
    header: RunHeader
    files: Mapping[str, str]
    """The hash of each file that the run depends on."""
    warnings: Sequence[str]
    sized: Sequence[Trial]
    """A trial of each case with `batch_size = "max"`, so that every job uses its size, and of
    a command's baseline, so that every job times as much of it."""


@dataclass(frozen=True)
class Store:
    folder: Path

    @classmethod
    def beside(cls, result: Path) -> "Store":
        return cls(result.with_name(result.name + _SUFFIX))

    def has(self, name: str) -> bool:
        return (self.folder / f"{name}.json").exists()

    def names(self) -> set[str]:
        return {file.stem for file in self.folder.glob("[!.]*.*")}

    def read(self, name: str) -> Any:
        return json.loads((self.folder / f"{name}.json").read_text())

    def write(self, name: str, value: Any) -> None:
        write_text(self.folder / f"{name}.json", strict_json(value))

    def remove(self, name: str) -> None:
        (self.folder / f"{name}.json").unlink(missing_ok=True)

    def plan(self) -> SharedPlan:
        plan = self.read(PLAN)
        header, sized = RunHeader.from_document(plan["header"]), plan.get("sized", ())
        return SharedPlan(header, plan["files"], plan["warnings"], [Trial(**t) for t in sized])

    def journal(self, task: int) -> Journal:
        path = self.folder / f"{task}{SUFFIX}"
        return Journal.parse(path, path.read_text(encoding="utf-8"))

    def request(self) -> Request:
        fields = self.read("request")["request"]
        return Request(**fields | {"data": fields["data"] and Path(fields["data"])}, budgeted=False)


def request_entry(request: Request, keyword: str) -> dict[str, Any]:
    names = ("scenario", "device", "repeats", "whole_epochs", "seed", "label")
    fields = {name: asdict(request)[name] for name in names}
    fields |= {"overrides": list(request.overrides), "data": request.data and str(request.data)}
    if request.command or request.allow_write or request.setup_timeout:
        fields |= {"command": list(request.command), "allow_write": list(request.allow_write)}
        fields["setup_timeout"] = request.setup_timeout
    fields |= {"allow_network": True} if request.allow_network else {}
    return {"request": fields, "keyword": keyword}


def changed_options(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    flags = {"scenario": "SCENARIO", "overrides": "--set", "keyword": "-k", "command": "COMMAND"}
    before, after = (entry["request"] | {"keyword": entry["keyword"]} for entry in (old, new))
    return [
        flags.get(key, f"--{key.replace('_', '-')}")
        for key in after
        if before.get(key) != after[key]
    ]


def unfinished_folder(request: Request, keyword: str) -> Path | None:
    """The folder of an unfinished Slurm run: beside `--out`, or the latest with these options."""
    if request.out:
        store = Store.beside(request.out)
        return store.folder if store.has("request") else None
    entry = request_entry(request, keyword)
    ours = [
        store.folder
        for store in map(Store, Path("results").glob(f"*{_SUFFIX}"))
        if store.has("request")
        and changed_options(store.read("request"), entry) in ([], ["--device"])
    ]
    return max(ours, key=lambda folder: folder.stat().st_mtime, default=None)


def task_count(cases: int, repeats: int) -> int:
    return math.ceil(cases * repeats / math.ceil(cases * repeats / _MOST_TASKS))


def trials_of_task(task: int, cases: int, repeats: int) -> list[tuple[int, int]]:
    """A task's trials, as (case index, trial number). Consecutive tasks interleave the cases."""
    size = math.ceil(cases * repeats / _MOST_TASKS)
    places = range(task * size, min((task + 1) * size, cases * repeats))
    return [(place % cases, place // cases) for place in places]
