"""The folder that a cluster run's jobs share: the request, the plan and each task, as JSON."""

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from trainsweep.measure.bench import Request
from trainsweep.result.files import strict_json, write_text

PLAN = "plan"
_MOST_TASKS = 1000  # Slurm's default limit on an array


@dataclass(frozen=True)
class Store:
    folder: Path

    def has(self, name: str) -> bool:
        return (self.folder / f"{name}.json").exists()

    def names(self) -> set[str]:
        return {file.stem for file in self.folder.glob("[!.]*.json")}

    def read(self, name: str) -> Any:
        return json.loads((self.folder / f"{name}.json").read_text())

    def write(self, name: str, value: Any) -> None:
        write_text(self.folder / f"{name}.json", strict_json(value))

    def request(self) -> Request:
        fields = self.read("request")["request"]
        return Request(**fields | {"data": fields["data"] and Path(fields["data"])})


def request_entry(request: Request, keyword: str) -> dict[str, Any]:
    names = ("scenario", "device", "repeats", "seed", "label")
    fields = {name: asdict(request)[name] for name in names}
    fields |= {"overrides": list(request.overrides), "data": request.data and str(request.data)}
    return {"request": fields, "keyword": keyword}


def task_count(cases: int, repeats: int) -> int:
    return math.ceil(cases * repeats / math.ceil(cases * repeats / _MOST_TASKS))


def trials_of_task(task: int, cases: int, repeats: int) -> list[tuple[int, int]]:
    """Each trial's case and number. Tasks start in order, which interleaves the cases."""
    size = math.ceil(cases * repeats / _MOST_TASKS)
    places = range(task * size, min((task + 1) * size, cases * repeats))
    return [(place % cases, place // cases) for place in places]
