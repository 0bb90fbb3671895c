"""A scenario: workloads, a baseline, grids of settings, and how to measure them."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trainsweep import suite
from trainsweep.errors import InputError, choices_hint
from trainsweep.plan.axes import ARG_PREFIX, NUMBERS, checked, flag
from trainsweep.plan.commands import SETUP_TIMEOUT, find_command
from trainsweep.plan.scenario_file import Grid, read_grid
from trainsweep.plan.settings import read_baseline
from trainsweep.plan.thresholds import read_gate
from trainsweep.plan.toml import flatten, read_toml
from trainsweep.plan.workloads import WorkloadRef, find_workload, names_workload
from trainsweep.textfile import expand_home


@dataclass(frozen=True, kw_only=True)
class Scenario:
    name: str
    source: str
    """What error messages call the scenario: its file, as the user wrote it."""
    workloads: tuple[WorkloadRef, ...]
    suite: str | None = None
    """Its version, if it gives a score."""
    baseline: dict[str, Any] = field(default_factory=dict)
    grids: tuple[Grid, ...] = ()
    gate: dict[str, Any] = field(default_factory=dict)
    data: Path | None = None
    allow_write: tuple[Path, ...] = ()
    """Where a command's trials may write for real."""
    allow_network: bool = False
    repeats: int = 3
    budget: float | None = None
    """Seconds for the whole run."""
    max_repeats: int | None = None
    """The most trials that a case gets within a budget. By default, `repeats`."""
    seed: int = 0
    min_time: float = 2.0
    whole_epochs: bool = False
    timeout: float = 300.0
    setup_timeout: float = 900.0
    target: float | None = None
    max_epochs: int = 20


def find_scenario(text: str, default: str) -> Scenario:
    """Load a shipped scenario or a TOML file. A workload gets the `default` scenario's grids."""
    shipped = suite.scenarios()
    if text in shipped:
        return replace(
            read_scenario(shipped[text]), source=f"scenario {text}", suite=suite.VERSIONS.get(text)
        )
    if names_workload(text):
        workload = find_workload(text, Path(), "the workload")
        scenario = read_scenario(shipped[default])
        return replace(
            scenario, name=workload.name, source=text, workloads=(workload,), budget=None
        )
    if Path(text).suffix or Path(text).is_file():
        return read_scenario(Path(text))
    choices = [*(shipped | suite.workloads()), "FILE.toml", "FILE.py"]
    raise InputError(f'"{text}" is not a scenario or a workload. {choices_hint(text, choices)}')


def scenario_for_command(command: WorkloadRef, text: str | None) -> Scenario:
    """The command alone or, with the name of a scenario, in place of that one's workloads."""
    shipped = suite.scenarios()
    if text is None:
        own = Scenario(name=command.name, source=command.name, workloads=(command,))
        return replace(own, setup_timeout=SETUP_TIMEOUT)
    if text in shipped:  # only its grids: the baseline is the script as it stands
        grids = [g for g in read_scenario(shipped[text]).grids if "workload" not in g]
        grids = [{k: v for k, v in grid.items() if not k.startswith(ARG_PREFIX)} for grid in grids]
        return replace(scenario_for_command(command, None), name=text, grids=tuple(grids))
    if names_workload(text):
        raise InputError(f"give the workload {text} or a command after --, and not both.")
    return read_scenario(Path(text), command)


def read_scenario(path: Path, command: WorkloadRef | None = None) -> Scenario:
    """Read a scenario file. A `command` replaces what it names to measure."""
    document = read_toml(path)
    baseline = read_baseline(document, str(path))
    command = command or read_command(document, path)
    workloads = (command,) if command else _read_workloads(document.get("workload"), path)
    if command:
        document = {"setup_timeout": SETUP_TIMEOUT, **document}
    return Scenario(
        name=path.stem,
        source=str(path),
        workloads=workloads,
        baseline=baseline,
        grids=_read_grids(document.get("grid", []), path, workloads),
        gate=read_gate(document.get("gate", {}), f"{path}: gate"),
        data=read_data(document, path),
        allow_write=tuple(
            path.parent / expand_home(p) for p in read_texts(document, "allow_write", path)
        ),
        **{
            key: checked(read, document[key], f"{path}: {key}")
            for key, read in (NUMBERS | {"whole_epochs": flag, "allow_network": flag}).items()
            if key in document
        },
    )


def read_command(document: dict[str, Any], path: Path) -> WorkloadRef | None:
    if "command" not in document:
        return None
    if "workload" in document:
        raise InputError(f"{path}: it has both workload and command. Keep one.")
    words = read_texts(document, "command", path)
    try:
        return find_command(words, path.parent)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def read_texts(document: dict[str, Any], key: str, path: Path) -> list[str]:
    value = document.get(key, [])
    if not isinstance(value, list) or not all(isinstance(text, str) for text in value):
        example = '["python", "train.py"]' if key == "command" else '["../data"]'
        raise InputError(f"{path}: {key} must be a list of strings, such as {example}.")
    return value


def read_data(document: dict[str, Any], path: Path) -> Path | None:
    data = document.get("data")
    if data is not None and not isinstance(data, str):
        raise InputError(f"{path}: data must be a path in quotes.")
    return None if data is None else path.parent / expand_home(data)


def _read_workloads(value: Any, path: Path) -> tuple[WorkloadRef, ...]:
    texts = value if isinstance(value, list) else [value]
    if not texts or not all(isinstance(text, str) for text in texts):
        raise InputError(
            f'{path}: it needs a workload: a name or a list of names, as in workload = "small_cnn".'
            ' Or give a command, as in command = ["python", "train.py"].'
            f" {choices_hint('', [*suite.workloads(), 'FILE.py', 'FILE.py:FUNCTION'])}"
        )
    found = tuple(dict.fromkeys(find_workload(t, path.parent, f"{path}: workload") for t in texts))
    names = [workload.name for workload in found]
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"{path}: two workloads are called {name}. Rename one file.")
    return found


def _read_grids(value: Any, path: Path, workloads: tuple[WorkloadRef, ...]) -> tuple[Grid, ...]:
    tables = value if isinstance(value, list) else [value]
    grids = []
    for index, table in enumerate(tables):
        where = f"{path}: grid[{index}]" if len(tables) > 1 else f"{path}: grid"
        settings = flatten(table, where)
        only = settings.pop("workload", None)
        grids.append(read_grid(settings, f"{where}."))
        if only is not None:
            chosen = _read_workloads(only, path)
            if extra := [ref.name for ref in chosen if ref not in workloads]:
                raise InputError(f"{where}.workload: {extra[0]} is not in the scenario's list.")
            grids[-1]["workload"] = [ref.name for ref in chosen]
    return tuple(grids)


def existing_data(path: Path, where: str) -> Path:
    if not expand_home(path).exists():
        raise InputError(f'{where} is "{path}", but there is no such file or folder.')
    return expand_home(path)


def with_overrides(scenario: Scenario, overrides: Grid) -> Scenario:
    """Apply `--set`: its keys replace those of every grid, or form the only grid."""
    if not overrides:
        return scenario
    return replace(scenario, grids=tuple(grid | overrides for grid in scenario.grids or ({},)))
