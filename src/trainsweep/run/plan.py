"""A scenario made ready on this machine: its cases, and a way to run jobs for them."""

import math
import os
import sys
import tempfile
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Any, Self

from trainsweep.errors import Edited, InputError
from trainsweep.plan.axes import ARG_PREFIX, checked
from trainsweep.plan.cases import Case, check_size, expand, make_case, shareable
from trainsweep.plan.scenario import NUMBERS, Scenario, existing_data, find_scenario, with_overrides
from trainsweep.plan.scenario_file import read_overrides
from trainsweep.plan.scratch import SCRATCH_VARIABLE
from trainsweep.plan.settings import to_flat
from trainsweep.plan.sources import edited_files
from trainsweep.plan.support import Hardware
from trainsweep.plan.workloads import WorkloadFacts, WorkloadRef
from trainsweep.process.jobs import Job, Outcome, Ranks, RepoCopy
from trainsweep.process.launcher import Launcher, TimeLimits
from trainsweep.result.files import require_writable
from trainsweep.result.records import FORMAT
from trainsweep.result.saving import lock
from trainsweep.sensors.checkup import check_machine
from trainsweep.sensors.gpu import read_driver
from trainsweep.sensors.machine import describe_commit, describe_host
from trainsweep.sensors.recorder import Recorder
from trainsweep.textfile import printable
from trainsweep.version import VERSION


@dataclass(frozen=True, kw_only=True)
class Request:
    """What the user asked for, on trainsweep's command line or on pytest's."""

    scenario: str | Scenario | None = None
    overrides: Sequence[str] = ()
    data: Path | None = None
    device: str = "auto"
    repeats: int | None = None
    seed: int | None = None
    label: str | None = None
    out: Path | None = None
    resume: bool = False
    shard: tuple[int, int] | None = None
    nodes: Ranks = field(default_factory=Ranks)


class Bench:
    """Building one checks all the input, so a mistake stops the run before any trial."""

    def __init__(
        self, request: Request, launcher: Launcher | None = None, tree: RepoCopy | None = None
    ) -> None:
        if sys.platform != "linux":
            raise InputError("Measuring needs Linux or WSL2. Reading results works everywhere.")
        self.request, self.began = request, time.monotonic()
        self._claim: IO[bytes] | None = None
        self.deadline = math.inf
        """On the monotonic clock: when a job that still runs is ended."""
        self.scenario = resolve_scenario(
            request, "cpu"
        )  # a mistake should not wait for torch to load
        if request.out:
            require_writable(request.out)
        self._scratch = tempfile.TemporaryDirectory(
            prefix="trainsweep-", ignore_cleanup_errors=True
        )
        self.scratch = Path(self._scratch.name)
        self.launcher, self._tree = launcher or Launcher(), tree
        try:
            device = self._ask(Job(kind="machine", device=request.device), "")
            self.hardware = Hardware(**device["hardware"] | {"nodes": request.nodes.nodes})
            self.scenario = resolve_scenario(request, "default" if self.hardware.gpus else "cpu")
            self.machine = device["machine"] | {"driver": read_driver().version} | describe_host()
            self.machine["nodes"] = request.nodes.nodes
            self.facts = {ref.name: self._facts(ref) for ref in self.scenario.workloads}
            self.cases = expand(self.scenario, self.facts)
        except BaseException:
            self.close()
            raise
        self.uuids: list[str] = device["uuids"]
        self.label: str = request.label or self.machine["gpu"] or self.machine["cpu"]
        self.warnings = self._machine_warnings(device)
        used = {item for case in self.cases for item in to_flat(case.settings).items()}
        self.warnings += [
            f"--set {key}={value} is in no case: the other settings leave it without effect."
            for key, values in read_overrides(request.overrides).items()
            for value in values
            if (key, value) not in used and not key.startswith(ARG_PREFIX)
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.launcher.close()
        self._scratch.cleanup()
        if self._claim:
            self._claim.close()

    def claim_device(self) -> None:
        """NVML sees another run only during its trials, and this sees it in between too."""
        name = self.uuids[0] if self.uuids else "cpu"
        try:
            file = Path(tempfile.gettempdir(), f"trainsweep-{os.getuid()}-{name}.lock")
            self._claim = lock(file, "busy")
        except InputError:
            device = "GPU" if self.uuids else "CPU"
            self.warnings.append(
                f"Another trainsweep run is using this {device}, which skews both."
            )
        except OSError:
            pass

    def warn(self) -> None:
        for warning in self.warnings:
            print(f"warning: {printable(warning)}", file=sys.stderr)

    def _machine_warnings(self, device: dict[str, Any]) -> list[str]:
        """What `doctor` would say, and any accelerator that this run leaves unused."""
        on_gpu, asked_for_cpu = bool(self.hardware.gpus), self.request.device.lower() == "cpu"
        present = [card.name for card in read_driver().cards] or [device["other_accelerator"]]
        unused = [] if on_gpu else [name for name in dict.fromkeys(present) if name]
        findings = [
            finding
            for finding in check_machine(device["torch"])
            if finding.remedy and (not asked_for_cpu or finding.topic in ("Cores", "/dev/shm"))
        ]
        return [
            *(f"This run uses the CPU, and leaves {name} unused." for name in unused),
            *(f"{finding.topic}: {finding.text} {finding.remedy}" for finding in findings),
        ]

    def require_unedited(self, workload: WorkloadRef) -> None:
        if edited := edited_files(self.facts[workload.name].files):
            raise Edited(f"{', '.join(edited)} changed while {workload.name} was measured.")

    def baseline(self, workload: WorkloadRef) -> Case:
        return make_case(workload, self.facts[workload.name], self.scenario.baseline, {})

    def job(self, kind: str, workload: WorkloadRef, **fields: Any) -> Job:
        data = self.scenario.data
        environment = {SCRATCH_VARIABLE: str(self.scratch), **fields.pop("environment", {})}
        return Job(
            kind=kind,
            device=self.machine["device"],
            workload=workload,
            data=None if data is None else str(data.absolute()),
            seed=self.scenario.seed,
            tree=self._tree,
            environment=environment,
            **fields,
        )

    def run(self, job: Job, recorder: Recorder | None = None) -> Outcome:
        limits = TimeLimits(self.scenario.timeout, self.scenario.setup_timeout, self.deadline)
        return self.launcher.run(job, limits, recorder)

    def header(self, cases: Sequence[Case]) -> dict[str, Any]:
        """The first line of a journal: all that a result holds besides its trials."""
        scenario = self.scenario
        return {
            "format": FORMAT,
            "version": VERSION,
            "run_id": uuid.uuid4().hex[:12],
            "datetime": datetime.now(UTC).isoformat(timespec="seconds"),
            "label": self.label,
            "scenario": {
                "name": scenario.name,
                "workloads": [workload.name for workload in scenario.workloads],
                **{key: getattr(scenario, key) for key in NUMBERS},
                "baseline": shareable(scenario.baseline),
                "grids": [shareable(grid) for grid in scenario.grids],
                "gate": scenario.gate,
            },
            "machine": self.machine,
            "commit": describe_commit(Path(scenario.workloads[0].file).parent),
            "data": {name: facts.data for name, facts in self.facts.items()},
            "code": {name: facts.code for name, facts in self.facts.items()},
            "baselines": {
                workload.name: shareable(to_flat(self.baseline(workload).settings))
                for workload in scenario.workloads
            },
            "cases": [
                {
                    "name": case.id,
                    "params": {"workload": case.workload.name, **shareable(to_flat(case.settings))},
                    "cell": shareable(case.cell),
                }
                for case in cases
            ],
        }

    def _facts(self, workload: WorkloadRef) -> WorkloadFacts:
        scenario = self.scenario
        keys = [key for table in (scenario.baseline, *scenario.grids) for key in table]
        arguments = [key.removeprefix(ARG_PREFIX) for key in keys if key.startswith(ARG_PREFIX)]
        job = self.job(
            "workload", workload, settings=scenario.baseline, options={"arguments": arguments}
        )
        facts = WorkloadFacts(**self._ask(job, f"{scenario.source}: "))
        if scenario.target is not None and not (facts.has_score and facts.has_epochs):
            lacking = "steps_per_epoch" if facts.has_score else "validation data and a score"
            raise InputError(f"{scenario.source}: target needs {workload.name} to have {lacking}.")
        return facts

    def _ask(self, job: Job, where: str) -> dict[str, Any]:
        outcome = self.run(job)
        if outcome.status != "ok":
            reason = str(outcome.reason)
            raise InputError(reason if reason.startswith(where.rstrip(" ")) else where + reason)
        return outcome.value


def resolve_scenario(request: Request, default: str) -> Scenario:
    scenario = request.scenario
    if not isinstance(scenario, Scenario):
        scenario = find_scenario(scenario or default, default)
    scenario = with_overrides(scenario, read_overrides(request.overrides))
    for key in ("repeats", "seed"):
        if (value := getattr(request, key)) is not None:
            scenario = replace(scenario, **{key: checked(NUMBERS[key], value, f"--{key}")})
    # Shards and nodes must agree on every trial, and each has a clock of its own.
    if request.repeats is not None or request.shard or request.nodes.nodes > 1:
        scenario = replace(scenario, budget=None)
    data = request.data or scenario.data
    if data is not None:
        data = existing_data(data, "--data" if request.data else f"{scenario.source}: data")
    check_size(scenario)
    return replace(scenario, data=data)
