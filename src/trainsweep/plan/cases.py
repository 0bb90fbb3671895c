"""Cases, their ids, and the expansion of a scenario's grids."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

from trainsweep.errors import InputError
from trainsweep.plan.axes import ARG_PREFIX
from trainsweep.plan.commands import args_key
from trainsweep.plan.scenario import Scenario
from trainsweep.plan.settings import DEFAULTS, Settings, effective, from_flat, to_flat
from trainsweep.plan.workloads import WorkloadFacts, WorkloadRef

MAX_CASES = 10_000


@dataclass(frozen=True)
class Case:
    workload: WorkloadRef
    settings: Settings
    cell: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """The values that its grid set on top of the baseline. Empty for the baseline itself."""

    @cached_property
    def id(self) -> str:
        return case_id(self.workload.name, shareable(to_flat(self.settings)))


def case_id(workload: str, settings: Mapping[str, Any]) -> str:
    words = [spell(k, v) for k, v in settings.items() if k not in DEFAULTS or v != DEFAULTS[k]]
    return f"{workload}[{','.join(words)}]" if words else workload


def spell(key: str, value: Any) -> str:
    """Format one setting for ids and tables: `pin_memory`, `amp=bf16`, `args.width=2`."""
    if value is True and key in DEFAULTS:
        return key
    # A string is quoted where it could be taken for a number, a boolean or the id's punctuation.
    bare = isinstance(value, str) and re.fullmatch(r"(?!(true|false)$)[^\W\d][\w./-]*", value)
    return f"{key}={value if bare else json.dumps(value, ensure_ascii=False)}"


def shareable(values: Mapping[str, Any]) -> dict[str, Any]:
    """Replace each absolute path by its name and a hash, so that a result can be shared."""

    def scrub(value: Any) -> Any:
        if isinstance(value, list):
            return [scrub(item) for item in value]
        if isinstance(value, str) and re.match(r"/[^/]", value):
            return f"{PurePosixPath(value).name}-{hashlib.sha256(value.encode()).hexdigest()[:6]}"
        return value

    return {key: scrub(value) for key, value in values.items()}


def check_size(scenario: Scenario) -> None:
    grids = (grid for workload in scenario.workloads for grid in grids_for(scenario, workload))
    count = sum(math.prod(map(len, grid.values())) for grid in grids)
    if count > MAX_CASES:
        raise InputError(
            f"{scenario.source}: its grids have {count:,} cases; the limit is {MAX_CASES:,}."
            " Split one large grid into several small ones."
        )


def expand(scenario: Scenario, facts: Mapping[str, WorkloadFacts]) -> list[Case]:
    """List the cases: each workload's baseline, then its grids. Equivalent cases appear once."""
    check_size(scenario)
    cases: dict[str, Case] = {}
    for workload in scenario.workloads:
        cells: list[dict[str, Any]] = [{}]
        for grid in grids_for(scenario, workload):
            cells += [
                dict(zip(grid, row, strict=True)) for row in itertools.product(*grid.values())
            ]
        for cell in cells:
            case = make_case(workload, facts[workload.name], scenario.baseline, cell)
            cases.setdefault(case.id, case)
    return list(cases.values())


def grids_for(scenario: Scenario, workload: WorkloadRef) -> list[dict[str, list[Any]]]:
    """Return the grids that apply to `workload`: those that name it, or name no workload."""
    return [
        {key: values for key, values in grid.items() if key != "workload"}
        for grid in scenario.grids
        if workload.name in grid.get("workload", [workload.name])
    ]


def make_case(
    workload: WorkloadRef,
    facts: WorkloadFacts,
    baseline: Mapping[str, Any],
    cell: Mapping[str, Any],
) -> Case:
    own = facts.baselines_by_args.get(args_key({**baseline, **cell}), facts.baseline)
    values = {**own, **baseline, **cell}
    for name, default in facts.arg_defaults.items():
        value = values.get(ARG_PREFIX + name)
        if type(value) is type(default) and value == default:
            del values[ARG_PREFIX + name]
    return Case(workload, effective(from_flat(values)), cell)
