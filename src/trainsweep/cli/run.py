"""`trainsweep run`."""

import sys
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from trainsweep.cli.after_dashes import command_of
from trainsweep.cli.options import (
    AllowNetwork,
    AllowWrite,
    Data,
    Device,
    Overrides,
    Repeats,
    SetupTimeout,
    WholeEpochs,
    option,
)
from trainsweep.errors import InputError
from trainsweep.signals import exit_status
from trainsweep.textfile import printable, warn

if TYPE_CHECKING:
    from trainsweep.run.plan import RunPlan
    from trainsweep.run.request import Request


class Place(StrEnum):
    LOCAL = "local"
    SLURM = "slurm"


def run(
    ctx: typer.Context,
    scenario: Annotated[
        str | None,
        typer.Argument(
            metavar="[SCENARIO]",
            help="A shipped scenario, a TOML file, or a workload. By default `default` on a GPU"
            " and `cpu` without one, and for a command after -- its baseline alone.",
        ),
    ] = None,
    overrides: Overrides = None,
    data: Data = None,
    device: Device = "auto",
    repeats: Repeats = None,
    budget: Annotated[
        float | None, option("SECONDS", "For the whole run. Cases that do not fit are left out.")
    ] = None,
    whole_epochs: WholeEpochs = False,
    allow_write: AllowWrite = None,
    allow_network: AllowNetwork = False,
    setup_timeout: SetupTimeout = None,
    seed: Annotated[int | None, option("N", "Seeds weights and order.")] = None,
    keyword: Annotated[
        str, option("EXPR", "Only the matching cases, and the baseline.", "-k")
    ] = "",
    label: Annotated[str | None, option("NAME", "What to call this machine.")] = None,
    out: Annotated[Path | None, option("FILE", "By default a new file in results/.")] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Finish a run that was cut short.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the cases, and stop.")] = False,
    shard: Annotated[str | None, option("I/N", "Every Nth case, from the Ith.")] = None,
    on: Annotated[Place, typer.Option(help="Where the trials run.")] = Place.LOCAL,
    partition: Annotated[str | None, option("NAME", "Slurm: the partition.")] = None,
    gpus: Annotated[
        int | None, option("N", "Slurm: GPUs a job. 1, or 0 with --device cpu.", min=0)
    ] = None,
    cpus: Annotated[int | None, option("N", "Slurm: cores a job.", min=1)] = None,
    minutes: Annotated[
        int | None, option("MINUTES", "Slurm: minutes a job, by default 30.", "--time", min=1)
    ] = None,
    constraint: Annotated[str | None, option("TEXT", "Slurm: node features.")] = None,
    nodes: Annotated[int, option("N", "Machines that share each ddp case.", min=1)] = 1,
    node_rank: Annotated[
        int | None, option("I", "Which this is, from 0. By default Slurm's.", min=0)
    ] = None,
    rendezvous: Annotated[str | None, option("HOST:PORT", "Where node 0 listens.")] = None,
) -> None:
    """Measure a scenario's cases, and rank them."""
    from trainsweep.cluster.store import unfinished_folder
    from trainsweep.process.jobs import read_nodes
    from trainsweep.result.merging import parse_shard
    from trainsweep.run.request import Request

    request = Request(
        scenario=scenario,
        command=command_of(ctx),
        allow_write=allow_write or (),
        allow_network=allow_network,
        setup_timeout=setup_timeout,
        overrides=overrides or (),
        data=data,
        device=device,
        repeats=repeats,
        budget=budget,
        whole_epochs=whole_epochs,
        seed=seed,
        label=label,
        out=out,
        resume=resume,
        shard=parse_shard(shard) if shard else None,
        nodes=read_nodes(nodes, node_rank, rendezvous),
    )
    if nodes > 1 and (shard or on is Place.SLURM):
        raise InputError("--nodes does not combine with --shard or --on slurm.")
    if budget is not None and (shard or nodes > 1 or on is Place.SLURM):
        raise InputError("--budget does not combine with --shard, --nodes or --on slurm.")
    if on is Place.LOCAL and (partition or constraint or cpus or minutes or gpus is not None):
        raise InputError("--partition, --gpus, --cpus, --time and --constraint need --on slurm.")
    if on is Place.LOCAL and resume and (folder := unfinished_folder(request, keyword)):
        raise InputError(f"{folder} holds a Slurm run. Add --on slurm to resume it.")
    if on is Place.LOCAL or dry_run:
        raise typer.Exit(_run_here(request, keyword, dry_run))
    if shard:
        raise InputError("--on slurm spreads the whole grid by itself. Drop --shard.")
    from trainsweep.cluster.gather import run_on_slurm
    from trainsweep.cluster.slurm import Resources

    gpus = int(device.lower() != "cpu") if gpus is None else gpus
    resources = Resources(partition, gpus, cpus, minutes or 30, constraint)
    raise typer.Exit(_print_results(*run_on_slurm(request, keyword, resources)))


def _run_here(request: "Request", keyword: str, dry_run: bool) -> int:
    from trainsweep.cluster.local import run_locally

    plan, done = run_locally(request, keyword, dry_run=dry_run)
    interruption = done.stopped_by if isinstance(done.stopped_by, KeyboardInterrupt) else None
    if not done.selected and not interruption:
        print(f"error: no case matches -k {printable(keyword)}. Try --dry-run.", file=sys.stderr)
        return 1
    if dry_run:
        warn(plan.warnings)
        index, count = request.shard or (1, 1)
        for case in done.selected[index - 1 :: count]:
            print(printable(case.id), flush=True)
            if reason := plan.skip_reason(case):
                print(f"  will be skipped: {reason}", file=sys.stderr)
        return 0
    if request.shard and request.shard[0] > len(done.selected):
        print(f"This shard is empty: there are {len(done.selected)} cases.", file=sys.stderr)
    saved = [done.sweep.path] if done.sweep and done.sweep.document else []
    if request.nodes.node:
        return _print_failures(done.sweep and done.sweep.document, interruption)
    return _print_results(saved, interruption, request.shard is None, plan)


def _print_failures(document: Any, interruption: KeyboardInterrupt | None) -> int:
    """Print only the failed cases, for a node other than node 0, which has the result."""
    from trainsweep.result.records import FAILURES

    others = document["trainsweep"]["not_ok"] if document else []
    failed = [case for case in others if case["status"] in FAILURES]
    for case in failed:
        print(printable(f"{case['name']}: {case['status']}. {case['reason']}"), file=sys.stderr)
    return _print_results([], interruption) if interruption else int(bool(failed))


def _print_results(
    paths: Sequence[Path],
    interruption: KeyboardInterrupt | None,
    whole: bool = True,
    plan: "RunPlan | None" = None,
) -> int:
    """Print the ranking, write the report, say what to use, and return the exit status.

    A shard is not `whole`: it gets no report, and passes even if none of its cases could run.
    """
    from trainsweep.report.blocks import show
    from trainsweep.report.ranked import ranked_blocks
    from trainsweep.result.read import read_results
    from trainsweep.result.records import FAILURES
    from trainsweep.run.recommendation import recommendation

    statuses: set[str] = set()
    for path, result in zip(paths, read_results(paths), strict=True):
        show(ranked_blocks(result))
        sys.stdout.flush()
        print(f"\nResult: {printable(path)}", file=sys.stderr)
        statuses |= {case.status for case in result.cases}
        if whole and not interruption and any(case.seconds for case in result.cases):
            from trainsweep.report.page import write_report

            folder = path.with_name(f"{path.name.removesuffix('.json')}-report")
            print(f"Report: {printable(write_report([result], {}, folder))}", file=sys.stderr)
            if plan and (advice := recommendation(result, plan)):
                print()
                show(advice)
    if interruption:
        hint = " Add --resume to finish the run." if paths else ""
        print(f"Interrupted.{hint}", file=sys.stderr)
        return exit_status(interruption)
    return int((whole and "ok" not in statuses) or not statuses.isdisjoint(FAILURES))
