"""For commands that run the user's workload in their own process."""

import contextlib
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import typer

from trainsweep.errors import InputError
from trainsweep.measure.jobs import Job
from trainsweep.plan.scenario import existing_data
from trainsweep.plan.scenario_file import read_baseline, read_overrides, read_toml
from trainsweep.plan.workloads import find_workload
from trainsweep.textfile import printable


def chosen_settings(file: Path | None, overrides: Sequence[str]) -> dict[str, Any]:
    """What `--settings` and `--set` lay over the workload's own baseline."""
    chosen = read_baseline(read_toml(file), str(file)) if file else {}
    for key, values in read_overrides(overrides).items():
        if len(values) > 1:
            raise InputError(f"--set {key} has several values. Give one, or use `trainsweep run`.")
        chosen[key] = values[0]
    return chosen


def workload_job(
    name: str, settings: dict[str, Any], data: Path | None, device: str, seed: int
) -> Job:
    workload = find_workload(name, Path(), "the workload")
    path = str(existing_data(data, "--data").absolute()) if data else None
    return Job(kind="", workload=workload, settings=settings, data=path, device=device, seed=seed)


@contextlib.contextmanager
def users_code(status: int) -> Iterator[None]:
    """Shows an error as the user's line. Exits with `status`, or with 2 for wrong input."""
    from trainsweep.measure.failures import explain
    from trainsweep.measure.ranks import yield_to_the_cause

    sys.argv = sys.argv[:1]  # a workload's own argparse must not see our options
    warnings.filterwarnings("ignore", "This DataLoader will create")
    sys.path.append(str(Path.cwd()))
    try:
        yield
    except (typer.Exit, BrokenPipeError):
        raise
    except (Exception, SystemExit) as error:
        yield_to_the_cause(error)
        outcome = explain(error)
        print(f"error: {printable(outcome.reason)}", file=sys.stderr)
        raise typer.Exit(2 if outcome.status in ("invalid", "skipped") else status) from None
