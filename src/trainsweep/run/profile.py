"""Profiling one case of a run's plan."""

import math
import os
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import cast

from trainsweep.analysis.remedies import cure_for, remedy_for_line, remedy_for_wait
from trainsweep.errors import InputError
from trainsweep.plan import commands
from trainsweep.plan.cases import Case
from trainsweep.plan.next_steps import KnownTraining
from trainsweep.plan.scenario import Scenario
from trainsweep.plan.scratch import SCRATCH_VARIABLE, cache_variables
from trainsweep.plan.settings import AXES, effective, from_flat
from trainsweep.process.confinement import unenforced
from trainsweep.process.jobs import Failure, Job
from trainsweep.process.launcher import Launcher, TimeLimits
from trainsweep.process.tasks import Launch, Profiled, TakeProfile, Timed
from trainsweep.run.command_target import ENTRY, launch_of
from trainsweep.run.gains import TRIAL, measure_gains
from trainsweep.run.request import Request, resolve_scenario
from trainsweep.run.runner import Runner
from trainsweep.sensors.checkup import load_findings
from trainsweep.sensors.disturbance import load_now
from trainsweep.sensors.machine import describe_host
from trainsweep.textfile import warn


def profile_case(
    runner: Runner,
    case: Case,
    task: TakeProfile,
    limits: TimeLimits | None = None,
    root: Path | None = None,
) -> Profiled | Failure:
    """The case's profile, with each finding's remedy, and files relative to `root`."""
    if reason := runner.plan.skip_reason(case):
        return Failure("skipped", reason)
    is_script = runner.plan.targets[case.workload].is_script
    if case.settings.parallel == "ddp" and not is_script:
        case = replace(case, settings=replace(case.settings, parallel="none", devices="all"))
    if isinstance(size := runner.batch_size(case, limits), Failure):
        return size
    if isinstance(found := runner.ask(case, task, limits), Failure):
        return found
    document = found.document
    document["case"] = case.id
    if not is_script:
        document["settings"] = {key: getattr(case.settings, key) for key in AXES}
        document["waste"] = []
        document["scope"] = "Timed over steps. A workload's validation is not part of it."
    found = replace(found, evidence=dict(runner.plan.facts(case.workload).evidence))
    return _completed(found, root or Path.cwd(), is_script=is_script)


def _completed(found: Profiled, root: Path, *, is_script: bool) -> Profiled:
    document, root = found.document, root.resolve()
    waits = document["waits"] or []
    training = KnownTraining(
        settings=document["settings"],
        machine=describe_host() | found.machine,
        readings={"data_wait_share": document["phases"]["data"]},
        evidence=found.evidence,
        is_script=is_script,
    )
    for line in document["lines"]:
        for part in (line, *line["inside"]):
            own = (
                line
                | part
                | {"phases": line["phases"] if part is line else {part["phase"]: part["share"]}}
            )
            part["remedy"] = cure_for(own, document["waste"]) or remedy_for_line(
                own, waits, training
            )
        del line["callee"]
    for wait in waits:
        wait["remedy"] = remedy_for_wait(wait, training)
    for entry in (*document["lines"], *waits, *document["waste"]):
        if entry["file"] and (file := Path(os.path.normpath(entry["file"]))).is_relative_to(root):
            entry["file"] = str(file.relative_to(root))
    return found


def profile_once(request: Request, trace: Path | None, after: float) -> Profiled:
    """Profile the request's baseline."""
    if trace:
        trace.parent.mkdir(parents=True, exist_ok=True)
    task = TakeProfile(trace=str(trace.absolute()) if trace else None, after=after)
    scenario = resolve_scenario(request, "cpu")
    if scenario.workloads[0].command:
        found = _profile_command(scenario, request.device, task)
    else:
        with Runner(request) as runner:
            warn(runner.claim_device())
            found = profile_case(runner, runner.plan.cases[0], task)
    if isinstance(found, Failure):
        raise InputError(f"{scenario.workloads[0].name}: {found.reason}")
    return found


def _profile_command(scenario: Scenario, device: str, task: TakeProfile) -> Profiled | Failure:
    """Without a plan, for which the script would have to start a second time."""
    (ref,), chosen = scenario.workloads, scenario.baseline
    launch = replace(
        launch_of(ref, scenario, device),
        words=commands.filled(ref.command, chosen),
        changes=commands.to_apply(chosen),
    )
    busy = (f"{load.text} {load.remedy}" for load in load_findings(load_now()) if load.remedy)
    warn([*unenforced(), *busy])
    with (
        tempfile.TemporaryDirectory(prefix="trainsweep-") as scratch,
        closing(Launcher()) as launcher,
    ):
        environment = {SCRATCH_VARIABLE: scratch, **cache_variables(Path(scratch), 0)}
        job = Job(task=task, entry=ENTRY, launch=launch, environment=environment)
        limits = TimeLimits(setup_timeout=math.inf)
        found = cast(Profiled | Failure, launcher.run(job, limits))

        def trial(own: Launch) -> Timed | Failure:
            return cast(Timed | Failure, launcher.run(replace(job, task=TRIAL, launch=own), limits))

        if isinstance(found, Profiled) and not task.after:
            measure_gains(found, launch, trial)
    if isinstance(found, Failure):
        return found
    found.document["case"] = Case(ref, effective(from_flat(chosen | found.document["settings"]))).id
    return _completed(found, Path.cwd(), is_script=True)
