"""`trainsweep tune`."""

import glob
import math
import re
import sys
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from trainsweep.cli.after_dashes import command_of, require_one
from trainsweep.cli.options import (
    AllowNetwork,
    AllowWrite,
    Data,
    Device,
    SetupTimeout,
    WholeEpochs,
    WorkloadUnlessCommand,
    option,
)
from trainsweep.errors import InputError, choices_hint
from trainsweep.plan.axes import ARG_PREFIX
from trainsweep.textfile import printable


def tune(
    ctx: typer.Context,
    workload: WorkloadUnlessCommand = None,
    budget: Annotated[
        float | None,
        option("SECONDS", "For all of it. By default it follows from the first trial.", min=1),
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with the tuning in --out, or else the latest.")
    ] = False,
    allow: Annotated[list[str] | None, option("precision,batch", "Widen the search.")] = None,
    max_memory: Annotated[str | None, option("SIZE", "The most memory, as in 8GiB.")] = None,
    max_cores: Annotated[
        float | None, option("N", "The most CPU load, in cores.", min=0.01)
    ] = None,
    data: Data = None,
    device: Device = "auto",
    whole_epochs: WholeEpochs = False,
    overrides: Annotated[
        list[str] | None,
        option(
            "args.NAME=V1,V2",
            "Values for a command's {NAME}. The first is the baseline's.",
            "--set",
        ),
    ] = None,
    allow_write: AllowWrite = None,
    allow_network: AllowNetwork = False,
    setup_timeout: SetupTimeout = None,
    out: Annotated[Path | None, option("DIR", "By default a new folder in results/.")] = None,
) -> None:
    """Find the fastest settings that train the same, and prove the gain."""
    from trainsweep.report import blocks
    from trainsweep.result.read import read_result
    from trainsweep.run.request import Request, single_scenario
    from trainsweep.tuning.advice import tuning_blocks
    from trainsweep.tuning.folder import tune_into
    from trainsweep.tuning.probe import ResourceLimits
    from trainsweep.tuning.progress import PROGRESS_FILE

    allowed = frozenset(word.strip().lower() for text in allow or () for word in text.split(","))
    for word in allowed - {"precision", "batch"}:
        raise InputError(f'--allow has "{word}". {choices_hint(word, ["precision", "batch"])}')
    limits = ResourceLimits(memory_bytes=_parse_size(max_memory), cores=max_cores or math.inf)
    require_one(workload, command := command_of(ctx))
    for text in overrides or ():
        if not command or not text.strip().startswith(ARG_PREFIX):
            raise InputError(f"--set {text}: tune takes only args.NAME, for a command's {{NAME}}.")
    # A command's start-up takes longer than its timing, so a longer timing costs little.
    scenario = replace(single_scenario("tune", workload, command, ()), min_time=2 if command else 1)
    stem = scenario.workloads[0].name.partition(":")[0]
    folder = out or Path("results") / f"tune-{stem}-{datetime.now():%Y%m%d-%H%M%S}"
    if resume:
        earlier = Path("results").glob(f"tune-{glob.escape(stem)}-{'[0-9]' * 8}-*/{PROGRESS_FILE}")
        folder = out or max((file.parent for file in earlier), default=folder)
        if not (resume := (folder / PROGRESS_FILE).exists()):
            print("There is no tuning to resume, so this one starts afresh.", file=sys.stderr)
    request = Request(
        scenario=scenario,
        overrides=overrides or (),
        data=data,
        device=device,
        whole_epochs=whole_epochs,
        allow_write=allow_write or (),
        allow_network=allow_network,
        setup_timeout=setup_timeout,
    )
    from trainsweep.report.page import earlier_page, write_report

    earlier_page(folder)
    tuning = tune_into(folder, request, budget=budget, allow=allowed, limits=limits, resumes=resume)
    blocks.show(tuning_blocks(tuning, folder / "best.toml"))
    write_report([read_result(folder / "result.json")], {}, folder)
    files = "best.toml, result.json" if tuning.searched else "result.json"
    print(f"\nIn {printable(folder)}: {files}, index.html", file=sys.stderr)
    raise typer.Exit(int(not (tuning.searched or tuning.is_cut_short)))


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
