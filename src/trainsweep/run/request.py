"""What the user asked for, on trainsweep's command line or on pytest's."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from trainsweep.plan.axes import NUMBERS, checked
from trainsweep.plan.cases import check_size
from trainsweep.plan.scenario import Scenario, existing_data, find_scenario, with_overrides
from trainsweep.plan.scenario_file import read_overrides
from trainsweep.process.jobs import Ranks


@dataclass(frozen=True, kw_only=True)
class Request:
    scenario: str | Scenario | None = None
    overrides: Sequence[str] = ()
    data: Path | None = None
    device: str = "auto"
    repeats: int | None = None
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
    if not isinstance(scenario, Scenario):
        scenario = find_scenario(scenario or default, default)
    scenario = with_overrides(scenario, read_overrides(request.overrides))
    for key in ("repeats", "seed"):
        if (value := getattr(request, key)) is not None:
            scenario = replace(scenario, **{key: checked(NUMBERS[key], value, f"--{key}")})
    if request.whole_epochs:
        scenario = replace(scenario, whole_epochs=True, budget=None)
    if request.repeats or request.shard or request.nodes.nodes > 1 or not request.budgeted:
        scenario = replace(scenario, budget=None)
    data = request.data or scenario.data
    if data is not None:
        data = existing_data(data, "--data" if request.data else f"{scenario.source}: data")
    check_size(scenario)
    return replace(scenario, data=data)
