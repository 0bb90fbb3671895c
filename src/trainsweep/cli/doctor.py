"""`trainsweep doctor`."""

import contextlib
from typing import TYPE_CHECKING, Annotated, Any

import typer

from trainsweep.cli.options import TableOrJson, TableOrJsonOption

if TYPE_CHECKING:
    from trainsweep.sensors.check_result import CheckResult

_SLOWS = ("torch", "Other users", "Throttling", "Load")


def doctor(
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit with 1 if the machine underperforms.")
    ] = False,
    form: TableOrJsonOption = TableOrJson.TABLE,
) -> None:
    """Check that this machine performs as it should, with a remedy for each finding."""
    from dataclasses import asdict

    from trainsweep.process.torch_facts import ask_torch
    from trainsweep.report import blocks
    from trainsweep.report.scores import limit_rows
    from trainsweep.result.files import strict_json
    from trainsweep.sensors.checkup import check_machine, has_nvidia_gpu

    torch = ask_torch()
    findings = check_machine(torch)
    slows = (*_SLOWS, *["CUDA"] * has_nvidia_gpu())
    faults = [own.topic for own in findings if own.remedy and own.topic in slows]
    limits, measured = ({}, []) if "error" in torch else _measured()
    findings += measured
    faults = list(dict.fromkeys(faults + [own.topic for own in measured if own.remedy]))
    if form is TableOrJson.JSON:
        found = {
            "findings": [asdict(own) | {"state": own.state} for own in findings],
            "limits": limits or None,
        }
        print(strict_json({"underperforms": bool(faults), "faults": faults, **found}, indent=1))
    else:
        rows = [
            [
                f.topic,
                f.state,
                (f.text, f.remedy) if f.remedy else f.text,
            ]
            for f in findings
        ]
        count = sum(bool(finding.remedy) for finding in findings)
        last = (
            f"{count} finding{'' if count == 1 else 's'} to check." if count else "Nothing to mend."
        )
        verdict = (
            f"This machine underperforms: see {', '.join(faults)}."
            if faults
            else "No sign that it underperforms."
        )
        table = blocks.Table(("Measured", "Limit"), list(map(list, limit_rows(limits).items())))
        blocks.show(
            [
                blocks.Table(("Topic", "State", "Finding"), rows, (0, 1, 2)),
                *[table] * bool(limits),
                f"{last} {verdict}",
            ]
        )
    raise typer.Exit(int(strict and bool(faults)))


def _measured() -> tuple[dict[str, Any], list["CheckResult"]]:
    import sys

    from trainsweep.analysis.health import health
    from trainsweep.process.jobs import Failure
    from trainsweep.process.launcher import Launcher
    from trainsweep.process.tasks import MeasureLimits
    from trainsweep.result.limits import checked_limits
    from trainsweep.result.privacy import scrub
    from trainsweep.run.limits import measure_limits
    from trainsweep.sensors.check_result import CheckResult

    if sys.platform != "linux":
        return {}, []
    with contextlib.closing(Launcher()) as launcher:
        found = measure_limits(launcher, "auto", MeasureLimits(is_whole=True))
    if isinstance(found, Failure):
        text = f"They could not be measured: {scrub(found.reason)}"
        return {}, [CheckResult("Limits", text, "A training is likely to fail in the same way.")]
    return found, health(checked_limits(found))
