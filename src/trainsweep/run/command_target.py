"""A user's own command as a target: its baseline is what the script is seen to do."""

import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from trainsweep.errors import InputError
from trainsweep.plan import commands, sources
from trainsweep.plan.axes import ARG_PREFIX
from trainsweep.plan.cases import grids_for
from trainsweep.plan.scenario import Scenario
from trainsweep.plan.settings import DEFAULTS, Flat, Settings, effective, from_flat, to_flat
from trainsweep.plan.support import Hardware, skip_reason
from trainsweep.plan.workloads import WorkloadFacts, WorkloadRef
from trainsweep.process.jobs import Job
from trainsweep.process.tasks import Check, DescribeCommand, Launch, Observed, Task, TimeTrial
from trainsweep.result.readings import Readings

ENTRY = "trainsweep.script.entry:do"
_LITTLE_WAIT = 0.02


@dataclass
class CommandTarget:
    facts: WorkloadFacts
    observed: Observed
    template: Job
    launch: Launch
    is_script = True

    @classmethod
    def describe(
        cls, ref: WorkloadRef, scenario: Scenario, blank: Job, ask: Callable[[Job], Any]
    ) -> Self:
        """Run the script once for each set of `args`, which may change its own settings."""
        launch, template = launch_of(ref, scenario, blank.device), replace(blank, entry=ENTRY)

        def observe(args: Flat, *, finds_span: bool) -> Observed:
            own = replace(launch, words=commands.filled(ref.command, args))
            found: Observed = ask(replace(template, task=DescribeCommand(finds_span), launch=own))
            return found

        first, *others = _argument_sets(scenario, ref)
        observed = observe(first, finds_span=True)
        if blank.device.lower().startswith("cuda") and not observed.uuids:
            raise InputError(f"The device is {blank.device}, but {ref.name} trains on the CPU.")
        by_args = {commands.args_key(first): _own_settings(observed)}
        for args in others:
            try:
                by_args[commands.args_key(args)] = _own_settings(observe(args, finds_span=False))
            except InputError:  # its trial will fail too, and record why
                continue
        named = (str(Path(ref.folder, word)) for word in ref.command[1:] if word.endswith(".sh"))
        files = sources.hash_files([*observed.files, ref.file, *named])
        # By its hash alone, since a command may hold paths and keys.
        hashes = files | {"command": sources.hash_text("\0".join(ref.command[1:]))}
        facts = WorkloadFacts(
            baseline=by_args[commands.args_key(first)],
            baselines_by_args=by_args,
            arg_defaults={},
            data={"kind": "script", "size": observed.size, "fingerprint": None},
            shuffled=observed.shuffled,
            evidence=observed.evidence,
            code=sources.fingerprint(hashes),
            files=files,
        )
        return cls(
            facts,
            observed,
            template,
            replace(launch, timed=observed.timed, evidence=observed.evidence),
        )

    def changes(self, settings: Flat) -> dict[str, Any]:
        own = self.facts.baselines_by_args.get(commands.args_key(settings), self.facts.baseline)
        return commands.changes_from(own, settings)

    def skip_reason(self, settings: Settings, hardware: Hardware) -> str | None:
        changes = self.changes(to_flat(settings))
        if "batch_size" in changes and settings.parallel == "ddp":
            return "With several ranks, batch_size is the script's own. Sweep it through {NAME}."
        refusal = commands.outside_skip_reason(changes, has_loader=self.observed.has_loader)
        return refusal or skip_reason(from_flat(changes), hardware)

    def job(self, settings: Flat, task: Task[Any]) -> Job:
        never_waits = self.observed.wait_share < _LITTLE_WAIT
        if isinstance(task, TimeTrial) and task.may_repeat and never_waits:
            task = replace(task, number=0, start=0.0)  # from which its seed follows
        launch = replace(
            self.launch,
            words=commands.filled(self.launch.words, settings),
            changes=self.changes(settings),
            baseline_changes=self.changes(task.baseline) if isinstance(task, Check) else {},
        )
        return replace(self.template, task=task, settings=settings, launch=launch)

    def train_words(self, options: Sequence[str]) -> list[str]:
        return ["train", *options, "--", *self.launch.words]

    def scenario_keys(self, relative: Callable[[Any], str]) -> dict[str, Any]:
        found = {
            "command": list(self.launch.words),
            "allow_write": list(map(relative, self.launch.allowed)),
            "allow_network": self.launch.allow_network,
        }
        return {key: value for key, value in found.items() if value}

    def to_store(self, settings: Flat) -> dict[str, Any]:
        return self.changes(settings) | {k: v for k, v in settings.items() if k not in DEFAULTS}

    def follow(self, readings: Readings) -> None:
        if timed := readings.get("timed"):
            self.launch = replace(self.launch, timed=timed)


def launch_of(ref: WorkloadRef, scenario: Scenario, device: str) -> Launch:
    return Launch(
        words=ref.command,
        folder=ref.folder,
        allowed=[str(path) for path in scenario.allow_write],
        allow_network=scenario.allow_network,
        variables=device_variables(device),
        timeout=scenario.timeout,
        setup_timeout=scenario.setup_timeout,
    )


def device_variables(device: str) -> dict[str, str]:
    """A script chooses its own device, so it is shown only the one that was asked for."""
    kind, _, index = device.lower().partition(":")
    if kind not in ("auto", "cpu", "cuda") or (index and not index.isdecimal()):
        raise InputError(f'"{device}" is not a device. Valid choices: auto, cpu, cuda, cuda:N.')
    if kind != "cpu" and not index:
        return {}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    chosen = (
        index if visible is None or not index else "".join(visible.split(",")[int(index) :][:1])
    )
    return {"CUDA_VISIBLE_DEVICES": "" if kind == "cpu" else chosen}


def _own_settings(observed: Observed) -> dict[str, Any]:
    return to_flat(effective(from_flat({**DEFAULTS, **observed.settings})))


def _argument_sets(scenario: Scenario, ref: WorkloadRef) -> list[Mapping[str, Any]]:
    """Each set of `args` that a case has, the baseline's first."""

    def each() -> Iterator[dict[str, Any]]:
        baseline = {k: v for k, v in scenario.baseline.items() if k.startswith(ARG_PREFIX)}
        yield baseline
        for grid in grids_for(scenario, ref):
            own = {key: values for key, values in grid.items() if key.startswith(ARG_PREFIX)}
            for row in itertools.product(*own.values()):
                yield baseline | dict(zip(own, row, strict=True))

    return list({commands.args_key(args): args for args in each()}.values())
