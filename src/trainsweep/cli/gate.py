"""`trainsweep gate`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from trainsweep.cli.after_dashes import command_of
from trainsweep.cli.options import (
    AllowNetwork,
    AllowWrite,
    Data,
    Device,
    Form,
    Format,
    Overrides,
    Repeats,
    SetupTimeout,
    WholeEpochs,
    option,
)
from trainsweep.errors import InputError


def gate(
    ctx: typer.Context,
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="BASELINE CANDIDATE | SCENARIO",
            help="Two result files or folders of them. With --against, a scenario or workload,"
            " unless a command follows --.",
        ),
    ] = None,
    threshold: Annotated[str | None, option("5%", "The slow-down that counts.")] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Exit 3 if a case is unclear.")] = False,
    allow: Annotated[
        list[str] | None, option("FIELD", "Compare despite another gpu, cpu, cores or data.")
    ] = None,
    allow_missing: Annotated[
        list[str] | None, option("PATTERN", "Cases that may be gone: an id, with * for any text.")
    ] = None,
    form: Form = Format.TABLE,
    junit: Annotated[Path | None, option("FILE", "Write JUnit XML too.")] = None,
    against: Annotated[
        str | None, option("GIT_REF", "Measure that commit and the working tree in turn.")
    ] = None,
    setup: Annotated[str | None, option("COMMAND", "With --against: builds each side.")] = None,
    budget: Annotated[
        float, option("SECONDS", "With --against: when to stop adding trials.", min=0)
    ] = 600,
    out: Annotated[Path | None, option("DIR", "With --against: keep both sides' results.")] = None,
    overrides: Overrides = None,
    data: Data = None,
    device: Device = "auto",
    repeats: Repeats = None,
    whole_epochs: WholeEpochs = False,
    allow_write: AllowWrite = None,
    allow_network: AllowNetwork = False,
    setup_timeout: SetupTimeout = None,
) -> None:
    """Fail on a regression, and not on noise. Exit 3 if no case could be judged."""
    from trainsweep.analysis import gate as analysis
    from trainsweep.plan.axes import checked
    from trainsweep.plan.thresholds import percentage
    from trainsweep.report import blocks, export
    from trainsweep.report import gate as report
    from trainsweep.result.files import remove_file, require_writable, strict_json, write_text
    from trainsweep.result.read import read_baselines, read_results

    arguments, command = arguments or [], command_of(ctx)
    rules = analysis.Rules(
        threshold=None if threshold is None else checked(percentage, threshold, "--threshold"),
        allow=[field.lower() for field in allow or ()],
        allow_missing=allow_missing or (),
    )
    if junit:
        require_writable(junit)
        remove_file(junit)  # if this gate cannot run, an old pass must not stand for it
    if against is None:
        if len(arguments) != 2:
            raise InputError("give BASELINE and CANDIDATE, or --against GIT_REF and a scenario.")
        measuring = setup, out, overrides, data, repeats, whole_epochs, device != "auto"
        if any([*measuring, allow_write, allow_network, setup_timeout]):
            raise InputError(
                "--setup, --out, --set, --data, --device, --repeats, --whole-epochs, --allow-write,"
                " --allow-network and --setup-timeout need --against."
            )
        found = analysis.gate(read_baselines(arguments[0]), read_results(arguments[1:]), rules)
    else:
        from trainsweep.against.compare import compare_to_ref
        from trainsweep.run.request import Request

        if len(arguments) > 1 or not (arguments or command):
            raise InputError(
                "with --against, give one scenario or workload, or a command after --."
            )
        request = Request(
            scenario=arguments[0] if arguments else None,
            command=command,
            allow_write=allow_write or (),
            allow_network=allow_network,
            setup_timeout=setup_timeout,
            overrides=overrides or (),
            data=data,
            device=device,
            repeats=repeats,
            whole_epochs=whole_epochs,
            budgeted=False,
        )
        found = compare_to_ref(against, request, rules, setup=setup, budget=budget, out=out)
    if junit:
        write_text(junit, report.junit(found, strict=strict))
    document = report.gate_document(found, strict=strict)
    if form is Format.JSON:
        print(strict_json(document, indent=1))
    elif form is Format.CSV:
        sys.stdout.write(export.to_csv(report.CSV_COLUMNS, document["cases"]))
    else:
        blocks.show(report.gate_blocks(found, strict=strict), as_markdown=form is Format.MARKDOWN)
    raise typer.Exit(found.exit_status(strict=strict))
