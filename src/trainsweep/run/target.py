"""A target is what a run measures. Everything from the trial on is the same for every kind."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, Self

from trainsweep import suite
from trainsweep.errors import InputError
from trainsweep.plan.axes import ARG_PREFIX
from trainsweep.plan.cases import grids_for
from trainsweep.plan.scenario import Scenario
from trainsweep.plan.settings import DEFAULTS, Flat, Settings
from trainsweep.plan.support import Hardware, skip_reason
from trainsweep.plan.workloads import WorkloadFacts, WorkloadRef
from trainsweep.process.jobs import Job, python_command
from trainsweep.process.tasks import DescribeWorkload, Launch, TakeProfile, Task
from trainsweep.result.readings import Readings
from trainsweep.run.command_target import ENTRY


class Target(Protocol):
    @property
    def is_script(self) -> bool:
        """Whether it is the user's program, which starts its own ranks and has no `Trainer`."""

    @property
    def facts(self) -> WorkloadFacts:
        """Its baseline, its data and its code."""

    def skip_reason(self, settings: Settings, hardware: Hardware) -> str | None:
        """Why it cannot run these settings here, or None if it can."""

    def job(self, settings: Flat, task: Task[Any]) -> Job:
        """The job that does the task with these settings."""

    def train_words(self, options: Sequence[str]) -> list[str]:
        """The arguments of the `trainsweep train` that has these options."""

    def scenario_keys(self, relative: Callable[[Any], str]) -> dict[str, Any]:
        """What names it at the top of a scenario file. `relative` spells a path for that file."""

    def to_store(self, settings: Flat) -> dict[str, Any]:
        """Those of the settings that a file must hold, for it to train with them all."""

    def follow(self, readings: Readings) -> None:
        """Time as much as the trial with these readings did, which another process planned."""


@dataclass(frozen=True)
class WorkloadTarget:
    """A function that returns a `Workload`, trained by our own loop."""

    facts: WorkloadFacts
    template: Job
    scenario: Scenario
    ref: WorkloadRef
    is_script = False

    @classmethod
    def describe(
        cls, workload: WorkloadRef, scenario: Scenario, blank: Job, ask: Callable[[Job], Any]
    ) -> Self:
        """Build the workload once, through `ask`, and check that it suits the scenario."""
        keys = [k for table in (scenario.baseline, *grids_for(scenario, workload)) for k in table]
        arguments = [key.removeprefix(ARG_PREFIX) for key in keys if key.startswith(ARG_PREFIX)]
        task = DescribeWorkload(arguments)
        data = None if scenario.data is None else str(scenario.data.absolute())
        job = replace(blank, task=task, workload=workload, data=data, settings=scenario.baseline)
        facts: WorkloadFacts = ask(job)
        if scenario.target is not None and not (facts.has_score and facts.has_epochs):
            lacking = "steps_per_epoch" if facts.has_score else "validation data and a score"
            raise InputError(f"{scenario.source}: target needs {workload.name} to have {lacking}.")
        return cls(facts, job, scenario, workload)

    def skip_reason(self, settings: Settings, hardware: Hardware) -> str | None:
        return skip_reason(settings, hardware)

    def job(self, settings: Flat, task: Task[Any]) -> Job:
        if isinstance(task, TakeProfile):  # by the hook, in a process that does nothing but train
            return self._profile_job(settings, task)
        return replace(self.template, task=task, settings=settings)

    def train_words(self, options: Sequence[str]) -> list[str]:
        data = ["--data", str(self.scenario.data)] if self.scenario.data else []
        return ["train", self._name(os.path.relpath), *options, *data]

    def scenario_keys(self, relative: Callable[[Any], str]) -> dict[str, Any]:
        data = {"data": relative(self.scenario.data)} if self.scenario.data else {}
        return {"workload": self._name(relative), **data}

    def to_store(self, settings: Flat) -> dict[str, Any]:
        own = self.facts.baseline
        return {k: v for k, v in settings.items() if v != DEFAULTS.get(k) or v != own.get(k)}

    def follow(self, readings: Readings) -> None:
        pass

    def _name(self, relative: Callable[[Any], str]) -> str:
        file, function = Path(self.ref.file), self.ref.name.partition(":")[2]
        if function:
            return f"{relative(file)}:{function}"
        return self.ref.name if file in suite.workloads().values() else relative(file)

    def _profile_job(self, settings: Flat, task: TakeProfile) -> Job:
        training = replace(self.template, task=task, settings=settings)
        launch = Launch(
            words=python_command("trainsweep.trial.endless", training.to_text()),
            folder=str(Path.cwd()),
            confined=False,
            timeout=self.scenario.timeout,
            setup_timeout=self.scenario.setup_timeout,
        )
        return replace(training, entry=ENTRY, launch=launch)
