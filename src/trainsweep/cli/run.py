"""`trainsweep run`: a thin front to `pytest benchmarks`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from trainsweep.cli.options import Data, Device, Overrides, Repeats
from trainsweep.textfile import printable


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
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the cases, and stop.")] = False,
) -> None:
    """Measure a scenario's cases, and rank them."""
    from trainsweep.measure.bench import Bench, Request
    from trainsweep.measure.front import run_pytest
    from trainsweep.plan.support import obstacle
    from trainsweep.signals import exit_status

    request = Request(
        scenario=scenario,
        overrides=overrides or (),
        data=data,
        device=device,
        repeats=repeats,
        seed=seed,
        label=label,
        out=out,
    )
    with Bench(request) as bench:
        done = run_pytest(bench, keyword, collect_only=dry_run)
    if not done.selected:
        print(f"error: no case matches -k {printable(keyword)}. Try --dry-run.", file=sys.stderr)
        raise typer.Exit(1)
    if dry_run:
        bench.warn()
        for case in done.selected:
            print(printable(case.id), flush=True)
            if reason := obstacle(case.settings, bench.hardware):
                print(f"  will be skipped: {reason}", file=sys.stderr)
        return
    status = _present(done.sweep.path) if done.sweep and done.sweep.document else 1
    if isinstance(done.stopped_by, KeyboardInterrupt):
        status = exit_status(done.stopped_by)
    raise typer.Exit(status)


def _present(path: Path) -> int:
    from trainsweep.report.blocks import show
    from trainsweep.report.page import write_report
    from trainsweep.report.ranked import ranked_blocks
    from trainsweep.result.read import read_result
    from trainsweep.result.records import FAILURES

    result = read_result(path)
    show(ranked_blocks(result))
    print(f"\nResult: {printable(path)}", file=sys.stderr)
    statuses = {case.status for case in result.cases}
    if "ok" in statuses:
        page = write_report(
            [result], {}, path.with_name(f"{path.name.removesuffix('.json')}-report")
        )
        print(f"Report: {printable(page)}", file=sys.stderr)
    return int("ok" not in statuses or not statuses.isdisjoint(FAILURES))
