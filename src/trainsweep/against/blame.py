"""Naming the lines that a regression comes from, by profiling both sides."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from trainsweep.analysis.causes import causes
from trainsweep.analysis.gate import CaseVerdict, Gate
from trainsweep.errors import InputError
from trainsweep.hook.redirect import RepoCopy
from trainsweep.process.jobs import Failure
from trainsweep.process.tasks import TakeProfile
from trainsweep.result.privacy import scrub
from trainsweep.run.profile import profile_case
from trainsweep.run.runner import Runner
from trainsweep.textfile import printable

_MOST_CASES = 5  # one edit tends to slow many cases, and each takes half a minute

Side = tuple[Runner, RepoCopy]


def with_causes(gate: Gate, sides: Sequence[Side]) -> Gate:
    """The gate with causes for the cases that slowed most. No verdict changes."""
    slower = [
        finding
        for finding in gate.findings
        if finding.verdict == "regressed"
        # Its CPU time may have settled the verdict while its time was still unclear.
        if (time := finding.readings["seconds"]).change > time.threshold
    ]
    slower.sort(key=lambda finding: -finding.readings["seconds"].change)
    blamed = {finding.id: _blamed(finding, sides) for finding in slower[:_MOST_CASES]}
    notes = [f"Only the {_MOST_CASES} cases that slowed most were profiled."] * (
        len(slower) > _MOST_CASES
    )
    findings = [blamed.get(finding.id, finding) for finding in gate.findings]
    return replace(gate, findings=findings, notes=[*gate.notes, *notes])


def _blamed(finding: CaseVerdict, sides: Sequence[Side]) -> CaseVerdict:
    print(f"Profiling both sides of {printable(finding.id)}.", file=sys.stderr)
    lines = []
    for (runner, repo), result in zip(sides, (finding.before, finding.after), strict=True):
        assert result is not None
        case = next(case for case in runner.plan.cases if case.id == result.id)
        task = TakeProfile(between=result.readings.get("timed", "steps") != "steps")
        try:
            found = profile_case(runner, case, task, root=Path(repo.repository))
        except InputError as error:
            found = Failure("failed", str(error))
        if isinstance(found, Failure):
            remark = f"No line can be named, since it could not be profiled. {scrub(found.reason)}"
            return replace(finding, remarks=[*finding.remarks, remark])
        lines.append(
            [line for line in found.document["lines"] if not Path(line["file"]).is_absolute()]
        )
    old, new = (_reader(repo) for _, repo in sides)
    grown = causes(lines[0], lines[1], 1 + finding.readings["seconds"].change, (old, new))
    remarks = [] if grown else ["No single line of the repository grew enough to be named."]
    return replace(finding, causes=grown, remarks=[*finding.remarks, *remarks])


def _reader(repo: RepoCopy) -> Callable[[str], list[str]]:
    def read(file: str) -> list[str]:
        try:
            return Path(repo.copy, file).read_text(errors="replace").split("\n")
        except OSError:
            return []

    return read
