"""`trainsweep run`: a thin front to `pytest benchmarks`, or to a Slurm cluster."""

import sys
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from trainsweep.cli.options import Data, Device, Overrides, Repeats
from trainsweep.errors import InputError
from trainsweep.signals import exit_status
from trainsweep.textfile import printable, warn

if TYPE_CHECKING:
    from trainsweep.run.request import Request


class Place(StrEnum):
    LOCAL = "local"
    SLURM = "slurm"


def run(
    scenario: Annotated[
        str | None,
        typer.Argument(
            metavar="[SCENARIO]",
            help="A shipped scenario, a TOML file, or a workload. By default `default` on a GPU"
            " and `cpu` without one.",
        ),
    ] = None,
    overrides: Overrides = None,
    data: Data = None,
    device: Device = "auto",
    repeats: Repeats = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Seeds weights and order.")] = None,
    keyword: Annotated[
        str, typer.Option("-k", metavar="EXPR", help="Only the matching cases, and the baseline.")
    ] = "",
    label: Annotated[
        str | None, typer.Option(metavar="NAME", help="What to call this machine.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="By default a new file in results/.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Finish a run that was cut short.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the cases, and stop.")] = False,
    shard: Annotated[
        str | None, typer.Option(metavar="I/N", help="Every Nth case, from the Ith.")
    ] = None,
    on: Annotated[Place, typer.Option(help="Where the trials run.")] = Place.LOCAL,
    partition: Annotated[
        str | None, typer.Option(metavar="NAME", help="Slurm: the partition.")
    ] = None,
    gpus: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, help="Slurm: GPUs a job. 1, or 0 with --device cpu."),
    ] = None,
    cpus: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Slurm: cores a job.")
    ] = None,
    minutes: Annotated[
        int | None,
        typer.Option(
            "--time", metavar="MINUTES", min=1, help="Slurm: minutes a job, by default 30."
        ),
    ] = None,
    constraint: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Slurm: node features.")
    ] = None,
    nodes: Annotated[
        int, typer.Option(metavar="N", min=1, help="Machines that share each ddp case.")
    ] = 1,
    node_rank: Annotated[
        int | None,
        typer.Option(metavar="I", min=0, help="Which this is, from 0. By default Slurm's."),
    ] = None,
    rendezvous: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Where node 0 listens.")
    ] = None,
) -> None:
    """Measure a scenario's cases, and rank them."""
    from trainsweep.cluster.store import unfinished_folder
    from trainsweep.process.jobs import read_nodes
    from trainsweep.result.merging import parse_shard
    from trainsweep.run.request import Request

    request = Request(
        scenario=scenario,
        overrides=overrides or (),
        data=data,
        device=device,
        repeats=repeats,
        seed=seed,
        label=label,
        out=out,
        resume=resume,
        shard=parse_shard(shard) if shard else None,
        nodes=read_nodes(nodes, node_rank, rendezvous),
    )
    if nodes > 1 and (shard or on is Place.SLURM):
        raise InputError("--nodes does not combine with --shard or --on slurm.")
    if on is Place.LOCAL and (partition or constraint or cpus or minutes or gpus is not None):
        raise InputError("--partition, --gpus, --cpus, --time and --constraint need --on slurm.")
    if on is Place.LOCAL and resume and (folder := unfinished_folder(request, keyword)):
        raise InputError(f"{folder} holds a Slurm run. Add --on slurm to resume it.")
    if on is Place.LOCAL or dry_run:
        raise typer.Exit(_run_here(request, keyword, dry_run))
    if shard:
        raise InputError("--on slurm spreads the whole grid by itself. Drop --shard.")
    from dataclasses import replace

    from trainsweep.cluster.gather import run_on_slurm
    from trainsweep.cluster.slurm import Resources

    gpus = int(device.lower() != "cpu") if gpus is None else gpus
    if gpus and device.lower() == "auto":  # a job that lost its GPU must not measure the CPU
        request = replace(request, device="cuda")
    resources = Resources(
        partition=partition, gpus=gpus, cpus=cpus, minutes=minutes or 30, constraint=constraint
    )
    raise typer.Exit(_present(*run_on_slurm(request, keyword, resources)))


def _run_here(request: "Request", keyword: str, dry_run: bool) -> int:
    from trainsweep.cluster.peers import Peers
    from trainsweep.run.runner import Runner
    from trainsweep.run.under_pytest import run_pytest

    peers = Peers(request.nodes) if request.nodes.nodes > 1 else None
    with Runner(request) as runner:
        done = run_pytest(runner, keyword, peers, collect_only=dry_run)
    interruption = done.stopped_by if isinstance(done.stopped_by, KeyboardInterrupt) else None
    if not done.selected and not interruption:
        print(f"error: no case matches -k {printable(keyword)}. Try --dry-run.", file=sys.stderr)
        return 1
    if dry_run:
        warn(runner.plan.warnings)
        index, count = request.shard or (1, 1)
        for case in done.selected[index - 1 :: count]:
            print(printable(case.id), flush=True)
            if reason := runner.plan.obstacle(case):
                print(f"  will be skipped: {reason}", file=sys.stderr)
        return 0
    if request.shard and request.shard[0] > len(done.selected):
        print(f"This shard is empty: there are {len(done.selected)} cases.", file=sys.stderr)
    saved = [done.sweep.path] if done.sweep and done.sweep.document else []
    if request.nodes.node:
        return _present_elsewhere(done.sweep and done.sweep.document, interruption)
    return _present(saved, interruption, request.shard is None)


def _present_elsewhere(document: Any, interruption: KeyboardInterrupt | None) -> int:
    """Node 0 has the result. The others say only what went wrong."""
    from trainsweep.result.records import FAILURES

    others = document["trainsweep"]["not_ok"] if document else []
    failed = [case for case in others if case["status"] in FAILURES]
    for case in failed:
        print(printable(f"{case['name']}: {case['status']}. {case['reason']}"), file=sys.stderr)
    return _present([], interruption) if interruption else int(bool(failed))


def _present(
    paths: Sequence[Path], interruption: KeyboardInterrupt | None, whole: bool = True
) -> int:
    """A shard is only a part, so it gets no report, and may well hold nothing that can run."""
    from trainsweep.report.blocks import show
    from trainsweep.report.ranked import ranked_blocks
    from trainsweep.result.read import read_results
    from trainsweep.result.records import FAILURES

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
    if interruption:
        print("Interrupted." + " Add --resume to finish the run." * bool(paths), file=sys.stderr)
        return exit_status(interruption)
    return int((whole and "ok" not in statuses) or not statuses.isdisjoint(FAILURES))
