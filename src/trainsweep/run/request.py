"""What the user asked for, on trainsweep's command line or on pytest's."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from trainsweep.errors import InputError
from trainsweep.plan.axes import ARG_PREFIX, NUMBERS, checked
from trainsweep.plan.cases import check_size
from trainsweep.plan.commands import find_command, require_placeholders
from trainsweep.plan.scenario import (
    Scenario,
    existing_data,
    find_scenario,
    scenario_for_command,
    with_overrides,
)
from trainsweep.plan.scenario_file import read_overrides, read_single_overrides
from trainsweep.plan.workloads import find_workload
from trainsweep.process.jobs import Ranks

_USUAL_MAX_REPEATS = 10


@dataclass(frozen=True, kw_only=True)
class Request:
    scenario: str | Scenario | None = None
    command: Sequence[str] = ()
    """What followed `--`."""
    allow_write: Sequence[str] = ()
    allow_network: bool = False
    setup_timeout: float | None = None
    overrides: Sequence[str] = ()
    data: Path | None = None
    device: str = "auto"
    repeats: int | None = None
    budget: float | None = None
    whole_epochs: bool = False
    seed: int | None = None
    label: str | None = None
    out: Path | None = None
    resume: bool = False
    shard: tuple[int, int] | None = None
    nodes: Ranks = field(default_factory=Ranks)
    budgeted: bool = True
    """Whether a scenario's `budget` may apply. Only a sweep on one machine keeps to it."""


def resolve_scenario(request: Request, default: str) -> Scenario:
    """The scenario with the request's options laid over it. Raises for any wrong input."""
    scenario = request.scenario
    if request.command and not isinstance(scenario, Scenario):
        scenario = scenario_for_command(find_command(request.command), scenario)
    elif not isinstance(scenario, Scenario):
        scenario = "hardware-cpu" if (scenario, default) == ("hardware", "cpu") else scenario
        scenario = find_scenario(scenario or default, default)
    is_command = bool(scenario.workloads[0].command)
    scenario = with_overrides(scenario, read_overrides(request.overrides, for_command=is_command))
    for key in ("repeats", "budget", "seed", "setup_timeout"):
        if (value := getattr(request, key)) is not None:
            number = checked(NUMBERS[key], value, f"--{key.replace('_', '-')}")
            scenario = replace(scenario, **{key: number})
    if is_command:
        scenario = _for_command(scenario, request)
    elif request.allow_write:
        raise InputError("--allow-write is for a command after --. A workload is not confined.")
    if request.whole_epochs:
        scenario = replace(scenario, whole_epochs=True)
    scenario = _with_budget(scenario, request)
    is_spread = request.shard or request.nodes.nodes > 1 or not request.budgeted
    if scenario.suite and request.data:
        raise InputError(f"{scenario.source} makes its own data. Drop --data.")
    if is_spread or request.overrides or request.whole_epochs:  # it is that suite no longer
        scenario = replace(scenario, suite=None)
    data = request.data or scenario.data
    if data is not None:
        data = existing_data(data, "--data" if request.data else f"{scenario.source}: data")
    check_size(scenario)
    return replace(scenario, data=data)


def _with_budget(scenario: Scenario, request: Request) -> Scenario:
    """Drop the scenario's budget where the options rule it out. `--budget` is never dropped."""
    if request.budget is None:
        spread = request.shard or request.nodes.nodes > 1 or not request.budgeted
        fixed = spread or request.repeats or request.whole_epochs
        return replace(scenario, budget=None) if fixed else scenario
    most = request.repeats or scenario.max_repeats or max(scenario.repeats, _USUAL_MAX_REPEATS)
    return replace(scenario, max_repeats=most)


def _for_command(scenario: Scenario, request: Request) -> Scenario:
    if request.data or scenario.data:
        raise InputError("a command finds its own data. Give the path among its arguments.")
    if scenario.target is not None:
        raise InputError(f"{scenario.source}: target needs a workload, which has a score.")
    if request.nodes.nodes > 1:
        raise InputError("--nodes needs a workload. A command starts its own ranks.")
    # Where the baseline gives an argument no value, its first value is the baseline's.
    given = {key: values[0] for grid in reversed(scenario.grids) for key, values in grid.items()}
    baseline = {k: v for k, v in given.items() if k.startswith(ARG_PREFIX)} | scenario.baseline
    require_placeholders(scenario.workloads[0].command, list(baseline))
    places = (*scenario.allow_write, *map(Path, request.allow_write))
    allowed = tuple(existing_data(place, "--allow-write").absolute() for place in places)
    is_online = scenario.allow_network or request.allow_network
    return replace(scenario, baseline=baseline, allow_write=allowed, allow_network=is_online)


def single_scenario(
    name: str, workload: str | None, command: Sequence[str], overrides: Sequence[str]
) -> Scenario:
    """A scenario of one workload or command, whose baseline has the settings of `--set`."""
    if workload is None:
        scenario = scenario_for_command(find_command(command), None)
    else:
        found = find_workload(workload, Path(), "the workload")
        scenario = Scenario(name=name, source=workload, workloads=(found,))
    baseline = read_single_overrides(overrides, for_command=workload is None)
    return replace(scenario, name=name, baseline=baseline)
