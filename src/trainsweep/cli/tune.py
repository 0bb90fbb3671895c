"""`trainsweep tune`."""

import math
import re
import sys
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from trainsweep.cli.options import Data, Device, WholeEpochs, WorkloadName, option
from trainsweep.errors import InputError, choices_hint
from trainsweep.textfile import printable


def tune(
    workload: WorkloadName,
    budget: Annotated[float, option("SECONDS", "For all of it.", min=1)] = 120,
    allow: Annotated[list[str] | None, option("precision,batch", "Widen the search.")] = None,
    max_memory: Annotated[str | None, option("SIZE", "The most memory, as in 8GiB.")] = None,
    max_cores: Annotated[
        float | None, option("N", "The most CPU load, in cores.", min=0.01)
    ] = None,
    data: Data = None,
    device: Device = "auto",
    whole_epochs: WholeEpochs = False,
    out: Annotated[Path | None, option("DIR", "By default a new folder in results/.")] = None,
) -> None:
    """Find the fastest settings that train the same, and prove the gain."""
    from trainsweep.plan.scenario import Scenario
    from trainsweep.plan.workloads import find_workload
    from trainsweep.report import blocks
    from trainsweep.result.read import read_result
    from trainsweep.run.request import Request
    from trainsweep.tuning.advice import tuning_blocks
    from trainsweep.tuning.budget import ResourceLimits
    from trainsweep.tuning.folder import tune_into

    allowed = frozenset(word.strip().lower() for text in allow or () for word in text.split(","))
    for word in allowed - {"precision", "batch"}:
        raise InputError(f'--allow has "{word}". {choices_hint(word, ["precision", "batch"])}')
    limits = ResourceLimits(memory_bytes=_parse_size(max_memory), cores=max_cores or math.inf)
    ref = find_workload(workload, Path(), "the workload")
    folder = out or Path("results") / f"tune-{Path(ref.file).stem}-{datetime.now():%Y%m%d-%H%M%S}"
    scenario = Scenario(name="tune", source=workload, workloads=(ref,), min_time=1)
    request = Request(scenario=scenario, data=data, device=device, whole_epochs=whole_epochs)
    tuning = tune_into(folder, request, budget, allowed, limits)
    blocks.show(tuning_blocks(tuning, folder / "best.toml"))
    from trainsweep.report.page import write_report

    write_report([read_result(folder / "result.json")], {}, folder)
    files = "best.toml, result.json" if tuning.searched else "result.json"
    print(f"\nIn {printable(folder)}: {files}, index.html", file=sys.stderr)
    raise typer.Exit(int(tuning.search.baseline.trial.status != "ok"))


def _parse_size(size: str | None) -> float:
    if size is None:
        return math.inf
    found = re.fullmatch(r"(\d+(?:\.\d+)?) *([kmgt])(i?)(b?)", size.strip().lower())
    if not found or not float(found[1]):
        raise InputError(
            f'--max-memory is "{size}". Give a size with its unit, as in 8GiB or 500MB.'
        )
    base = 1000 if found[4] and not found[3] else 1024
    return float(float(found[1]) * base ** ("kmgt".index(found[2]) + 1))
