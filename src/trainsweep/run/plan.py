"""A scenario as this machine will run it. Making it checks all the input, before any trial."""

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from trainsweep import suite
from trainsweep.errors import InputError
from trainsweep.hook.redirect import RepoCopy
from trainsweep.plan.axes import ARG_PREFIX, NUMBERS
from trainsweep.plan.cases import Case, expand, make_case, shareable
from trainsweep.plan.scenario import Scenario
from trainsweep.plan.scenario_file import read_overrides
from trainsweep.plan.scratch import SCRATCH_VARIABLE
from trainsweep.plan.settings import DEFAULTS, to_flat
from trainsweep.plan.support import Hardware, lacking
from trainsweep.plan.workloads import WorkloadFacts, WorkloadRef
from trainsweep.process.confinement import unenforced
from trainsweep.process.jobs import Failure, Job
from trainsweep.process.launcher import TimeLimits
from trainsweep.process.tasks import DescribeDevice, DeviceFacts
from trainsweep.result.header import PlannedCase, RunHeader
from trainsweep.run.command_target import CommandTarget
from trainsweep.run.forker import Forker
from trainsweep.run.request import Request, resolve_scenario
from trainsweep.run.target import Target, WorkloadTarget
from trainsweep.sensors.checkup import check_machine
from trainsweep.sensors.gpu import read_driver
from trainsweep.sensors.machine import describe_commit, describe_host
from trainsweep.textfile import printable, warn


@dataclass(frozen=True, kw_only=True)
class RunPlan:
    request: Request
    scenario: Scenario
    hardware: Hardware
    machine: Mapping[str, Any]
    uuids: Sequence[str]
    targets: Mapping[WorkloadRef, Target]
    cases: Sequence[Case]
    warnings: Sequence[str]

    def facts(self, workload: WorkloadRef) -> WorkloadFacts:
        return self.targets[workload].facts

    def baseline(self, workload: WorkloadRef, like: Case | None = None) -> Case:
        """With the `args` of the case that it is `like`: a script's settings depend on them."""
        args = {ARG_PREFIX + k: v for k, v in like.settings.args.items()} if like else {}
        return make_case(workload, self.facts(workload), self.scenario.baseline, args)

    def skip_reason(self, case: Case) -> str | None:
        """Why the case will be skipped, where that is known without trying it."""
        return self.targets[case.workload].skip_reason(case.settings, self.hardware)

    def header(self, cases: Sequence[Case]) -> RunHeader:
        scenario, workloads = self.scenario, self.scenario.workloads
        return RunHeader(
            label=self.request.label or self.machine["gpu"] or self.machine["cpu"],
            scenario={
                "name": scenario.name,
                "workloads": [workload.name for workload in workloads],
                **{key: getattr(scenario, key) for key in NUMBERS},
                "whole_epochs": scenario.whole_epochs,
                "baseline": shareable(scenario.baseline),
                "grids": [shareable(grid) for grid in scenario.grids],
                "gate": scenario.gate,
                **({"suite": scenario.suite} if scenario.suite else {}),
            },
            machine=self.machine,
            commit=describe_commit(Path(workloads[0].file).parent),
            data={w.name: self.facts(w).data for w in workloads},
            code={w.name: self.facts(w).code for w in workloads},
            baselines={w.name: shareable(to_flat(self.baseline(w).settings)) for w in workloads},
            cases=[PlannedCase.of(case) for case in cases],
        )


def make_plan(
    request: Request, launcher: Forker, scratch: Path, repo_copy: RepoCopy | None
) -> RunPlan:
    scenario = resolve_scenario(request, "cpu")
    limits = TimeLimits(scenario.timeout, scenario.setup_timeout)

    def ask(job: Job, where: str = "") -> Any:
        if isinstance(answer := launcher.run(job, limits), Failure):
            raise InputError(where + answer.reason.removeprefix(where))
        return answer

    environment = {SCRATCH_VARIABLE: str(scratch)}
    blank = Job(task=DescribeDevice(), device=request.device, seed=scenario.seed)
    template = replace(blank, repo_copy=repo_copy, environment=environment)
    targets: dict[WorkloadRef, Target] = {}
    if (ref := scenario.workloads[0]).command:
        warn(unenforced())
        print(f"Running {printable(ref.name)} to find its training.", file=sys.stderr)
        limits = replace(limits, setup_timeout=math.inf)  # the job keeps its own
        targets[ref] = command = CommandTarget.describe(
            ref, scenario, template, partial(ask, where=f"{ref.name}: ")
        )
        device = DeviceFacts(command.observed.machine, {}, command.observed.uuids, None)
        hardware = Hardware.of(device.machine)
        left_out = [*command.observed.warnings, *lacking(scenario.baseline, hardware).values()]
    else:
        device, left_out = ask(blank), []
        scenario = resolve_scenario(request, "default" if device.uuids else "cpu")
        template = replace(template, device=device.machine["device"])
        hardware = Hardware.of({**device.machine, "nodes": request.nodes.nodes})
        if scenario.suite:
            scenario = _suited_to(scenario, hardware)
        elif isinstance(request.scenario, str) and request.scenario in suite.VERSIONS:
            left_out.append("With these options it is not the suite, so there will be no score.")
        for ref in scenario.workloads:
            where = f"{scenario.source}: "
            target = WorkloadTarget.describe(ref, scenario, template, partial(ask, where=where))
            lacks = lacking({**target.facts.baseline, **scenario.baseline}, hardware)
            left_out += [f"{ref.name}: {warning}" for warning in lacks.values()]
            baseline = {**target.facts.baseline, **{key: DEFAULTS[key] for key in lacks}}
            targets[ref] = replace(target, facts=replace(target.facts, baseline=baseline))
    lacks = lacking(scenario.baseline, hardware)
    kept = {key: value for key, value in scenario.baseline.items() if key not in lacks}
    scenario = replace(scenario, baseline=kept)
    cases = expand(scenario, {ref.name: target.facts for ref, target in targets.items()})
    host = {"driver": read_driver().version, **describe_host(), "nodes": request.nodes.nodes}
    unused = _unused_overrides(request, cases)
    return RunPlan(
        request=request,
        scenario=scenario,
        hardware=hardware,
        machine={**host, **device.machine},
        uuids=device.uuids,
        targets=targets,
        cases=cases,
        warnings=[*_machine_warnings(request, device), *left_out, *unused],
    )


def _suited_to(scenario: Scenario, hardware: Hardware) -> Scenario:
    """A suite is tuned in the half precision that the GPU has."""
    if hardware.gpus and scenario.suite == suite.VERSIONS["hardware-cpu"]:
        raise InputError(f"{scenario.source} scores a CPU. Add --device cpu, or run hardware.")
    half = {"amp": ["bf16" if hardware.capability >= 8 else "fp16"]}
    return replace(scenario, grids=tuple(g | half if "amp" in g else g for g in scenario.grids))


def _machine_warnings(request: Request, device: DeviceFacts) -> Iterator[str]:
    """Any accelerator that this run leaves unused, and what `doctor` would say."""
    present = [gpu.name for gpu in read_driver().gpus] or [device.other_accelerator or ""]
    for name in () if device.uuids else filter(None, dict.fromkeys(present)):
        yield f"This run uses the CPU, and leaves {name} unused."
    # A command has a torch of its own, which is not asked.
    for found in check_machine(device.torch or {"error": ""}):
        of_host = found.topic in ("Cores", "/dev/shm", "Load")
        applies = of_host or (device.torch and request.device.lower() != "cpu")
        if found.remedy and applies:
            yield f"{found.topic}: {found.text} {found.remedy}"


def _unused_overrides(request: Request, cases: Sequence[Case]) -> Iterator[str]:
    used = {item for case in cases for item in to_flat(case.settings).items()}
    for key, values in read_overrides(request.overrides).items():
        for value in values:
            if (key, value) not in used and not key.startswith(ARG_PREFIX):
                yield f"--set {key}={value} is in no case: other settings leave it without effect."
