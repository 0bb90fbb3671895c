"""`trainsweep profile`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from trainsweep.cli.after_dashes import command_of, require_one
from trainsweep.cli.options import (
    AllowNetwork,
    AllowWrite,
    Data,
    Device,
    OneValue,
    SetupTimeout,
    TableOrJson,
    TableOrJsonOption,
    WorkloadUnlessCommand,
    option,
)
from trainsweep.textfile import printable


def profile(
    ctx: typer.Context,
    workload: WorkloadUnlessCommand = None,
    overrides: OneValue = None,
    out: Annotated[Path | None, option("DIR", "Write a page and a trace for Perfetto.")] = None,
    form: TableOrJsonOption = TableOrJson.TABLE,
    after: Annotated[
        float, option("SECONDS", "Look only after it has trained for so long.", min=0)
    ] = 0,
    data: Data = None,
    device: Device = "auto",
    allow_write: AllowWrite = None,
    allow_network: AllowNetwork = False,
    setup_timeout: SetupTimeout = None,
) -> None:
    """Show where a step's time goes: its phases, your costliest lines, and its operators."""
    from trainsweep.report import blocks, profile_page
    from trainsweep.report.profile import profile_blocks
    from trainsweep.result.files import strict_json
    from trainsweep.run.profile import profile_once
    from trainsweep.run.request import Request, single_scenario

    require_one(workload, command := command_of(ctx))
    request = Request(
        scenario=single_scenario("profile", workload, command, overrides or ()),
        data=data,
        device=device,
        allow_write=allow_write or (),
        allow_network=allow_network,
        setup_timeout=setup_timeout,
    )
    if out:
        profile_page.require_own_folder(out)
    found = profile_once(request, out and out / profile_page.TRACE, after)
    if out:
        page = profile_page.write_page(found.document, found.stacks, out)
    if form is TableOrJson.JSON:
        print(strict_json(found.document, indent=1))
    else:
        blocks.show(profile_blocks(found.document))
    if out:
        print(
            f"\nPage: {printable(page)}\nTrace: {printable(out / profile_page.TRACE)}",
            file=sys.stderr,
        )
