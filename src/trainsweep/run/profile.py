"""Profiling one case of a run's plan."""

import os
from dataclasses import replace
from pathlib import Path

from trainsweep.analysis.remedies import most_gain, remedy_for_line, remedy_for_wait
from trainsweep.errors import InputError
from trainsweep.plan.cases import Case
from trainsweep.process.jobs import Failure
from trainsweep.process.launcher import TimeLimits
from trainsweep.process.tasks import Profiled, TakeProfile
from trainsweep.run.request import Request
from trainsweep.run.runner import Runner
from trainsweep.textfile import warn


def profile_case(
    runner: Runner,
    case: Case,
    task: TakeProfile,
    limits: TimeLimits | None = None,
    root: Path | None = None,
) -> Profiled | Failure:
    """The case's profile, with each finding's gain and remedy, and files relative to `root`."""
    if reason := runner.plan.obstacle(case):
        return Failure("skipped", reason)
    if case.settings.parallel == "ddp" and not case.workload.command:
        case = replace(case, settings=replace(case.settings, parallel="none", devices="all"))
    if isinstance(size := runner.batch_size(case, limits), Failure):
        return size
    if isinstance(found := runner.ask(case, task, limits), Failure):
        return found
    document, root = found.document, (root or Path.cwd()).resolve()
    document["case"] = case.id
    if not case.workload.command:
        own = {key: getattr(case.settings, key) for key in ("data_on", "num_workers", "compile")}
        document["settings"] |= own
        document["scope"] = "Timed over steps. A workload's validation is not part of it."
    for line in document["lines"]:
        line |= {"most_gain": most_gain(line["share"]), "remedy": remedy_for_line(line, document)}
    for wait in document["waits"] or ():
        wait["remedy"] = remedy_for_wait(wait["code"])
    for entry in (*document["lines"], *(document["waits"] or ())):
        if (file := Path(os.path.normpath(entry["file"]))).is_relative_to(root):
            entry["file"] = str(file.relative_to(root))
    return found


def profile_once(request: Request, trace: Path | None) -> Profiled:
    """Profile the request's baseline."""
    with Runner(request) as runner:
        warn(runner.claim_device())
        if trace:
            trace.parent.mkdir(parents=True, exist_ok=True)
        task = TakeProfile(trace=str(trace.absolute()) if trace else None)
        found = profile_case(runner, runner.plan.cases[0], task)
    if isinstance(found, Failure):
        raise InputError(f"{runner.plan.cases[0].id}: {found.reason}")
    return found
