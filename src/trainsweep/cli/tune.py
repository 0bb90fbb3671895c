"""`trainsweep tune`."""

import math
import re
import sys
import tempfile
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from trainsweep.cli.options import Data, Device, WorkloadName
from trainsweep.errors import InputError, choices_hint
from trainsweep.textfile import printable, warn


def tune(
    workload: WorkloadName,
    budget: Annotated[float, typer.Option(metavar="SECONDS", min=1, help="For all of it.")] = 120,
    allow: Annotated[
        list[str] | None, typer.Option(metavar="precision,batch", help="Widen the search.")
    ] = None,
    max_memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The most device memory, as in 8GiB.")
    ] = None,
    max_cores: Annotated[
        float | None, typer.Option(metavar="N", min=0.01, help="The most CPU load, in cores.")
    ] = None,
    data: Data = None,
    device: Device = "auto",
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="By default a new folder in results/.")
    ] = None,
) -> None:
    """Find the fastest settings that train the same, and prove the gain."""
    from trainsweep.plan.scenario import Scenario
    from trainsweep.plan.workloads import find_workload
    from trainsweep.report import blocks
    from trainsweep.result.files import require_writable, write_text
    from trainsweep.result.read import read_result
    from trainsweep.run.request import Request
    from trainsweep.run.runner import Runner
    from trainsweep.tuning import tune as tuner
    from trainsweep.tuning.advice import tuning_blocks
    from trainsweep.tuning.budget import ResourceLimits
    from trainsweep.tuning.snippets import best_scenario

    allowed = frozenset(word.strip().lower() for text in allow or () for word in text.split(","))
    for word in allowed - {"precision", "batch"}:
        raise InputError(f'--allow has "{word}". {choices_hint(word, ["precision", "batch"])}')
    limits = ResourceLimits(memory_bytes=_bytes(max_memory), cores=max_cores or math.inf)
    ref = find_workload(workload, Path(), "the workload")
    folder = out or Path("results") / f"tune-{Path(ref.file).stem}-{datetime.now():%Y%m%d-%H%M%S}"
    scenario = Scenario(name="tune", source=workload, workloads=(ref,), min_time=1)
    with Runner(Request(scenario=scenario, data=data, device=device), exploring=True) as runner:
        require_writable(folder / "result.json")
        _keep_earlier(folder)
        warn(runner.claim_device())
        tuning = tuner.tune(
            runner,
            budget=budget,
            allow=allowed,
            limits=limits,
            path=folder / "result.json",
        )
    if tuning.searched:
        write_text(folder / "best.toml", best_scenario(tuning, folder))
    blocks.show(tuning_blocks(tuning, folder / "best.toml"))
    from trainsweep.report.page import write_report

    write_report([read_result(folder / "result.json")], {}, folder)
    print(
        f"\nIn {printable(folder)}: {'best.toml, ' * tuning.searched}result.json, index.html",
        file=sys.stderr,
    )
    raise typer.Exit(int(tuning.search.baseline.trial.status != "ok"))


def _keep_earlier(folder: Path) -> None:
    """An earlier tuning is neither lost nor mixed with this one."""
    if any(folder.glob("result.json*")):  # a tuning that was killed has left its journal
        earlier = Path(tempfile.mkdtemp(prefix="earlier-", dir=folder))
        for pattern in ("result.json*", "best.toml", "index.html", "[0-9][0-9]-*.[ps][nv]g"):
            for file in list(folder.glob(pattern)):
                file.rename(earlier / file.name)
        print(f"The earlier tuning is now in {printable(earlier)}.", file=sys.stderr)


def _bytes(size: str | None) -> float:
    if size is None:
        return math.inf
    found = re.fullmatch(r"(\d+(?:\.\d+)?) *([kmgt])(i?)(b?)", size.strip().lower())
    if not found or not float(found[1]):
        raise InputError(
            f'--max-memory is "{size}". Give a size with its unit, as in 8GiB or 500MB.'
        )
    base = 1000 if found[4] and not found[3] else 1024
    return float(float(found[1]) * base ** ("kmgt".index(found[2]) + 1))
