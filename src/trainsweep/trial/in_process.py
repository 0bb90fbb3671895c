"""For commands that run the user's workload in their own process."""

import contextlib
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from trainsweep.plan.scenario import existing_data, read_data
from trainsweep.plan.scenario_file import read_single_overrides
from trainsweep.plan.settings import read_baseline
from trainsweep.plan.toml import read_toml
from trainsweep.plan.workloads import WorkloadRef, find_workload, split_workload
from trainsweep.process.jobs import Job
from trainsweep.process.tasks import Task
from trainsweep.textfile import printable


def workload_job(
    task: Task[Any],
    name: str,
    overrides: Sequence[str],
    data: Path | None,
    *,
    settings: Path | None = None,
    device: str = "auto",
    seed: int = 0,
) -> Job:
    """The job for a task, with the settings that `--settings` and `--set` give."""
    workload = find_workload(name, Path(), "the workload")
    data = data and existing_data(data, "--data")
    chosen: dict[str, Any] = {}
    if settings is not None:
        document = read_toml(settings)
        chosen = read_baseline(document, str(settings))
        if _is_for(workload, document, settings) and data is None:
            data = read_data(document, settings)
            data = data and existing_data(data, f"{settings}: data")
    chosen |= read_single_overrides(overrides)
    path = None if data is None else str(data.absolute())
    return Job(task=task, workload=workload, settings=chosen, data=path, device=device, seed=seed)


def _is_for(workload: WorkloadRef, scenario: dict[str, Any], file: Path) -> bool:
    """Whether the scenario names this workload, wherever its file lies. Warns if it does not."""
    listed = scenario.get("workload", [])
    texts = [str(text) for text in (listed if isinstance(listed, list) else [listed])]
    names = [WorkloadRef(*split_workload(text)).name for text in texts]
    if names and workload.name not in names:
        warning = f"{file} is for {', '.join(names)}, not {workload.name}"
        print(f"warning: {printable(warning)}. Only its [baseline] is used.", file=sys.stderr)
        return False
    return True


@contextlib.contextmanager
def users_code(status: int) -> Iterator[None]:
    """Shows an error as the user's line. Exits with `status`, or with 2 for wrong input."""
    from trainsweep.process.failures import explain  # these import torch, which takes a while
    from trainsweep.process.ranks import wait_if_peer_failed

    sys.argv = sys.argv[:1]  # a workload's own argparse must not see our options
    warnings.filterwarnings("ignore", "This DataLoader will create")
    sys.path.append(str(Path.cwd()))
    try:
        yield
    except BrokenPipeError:
        raise
    except (Exception, SystemExit) as error:
        wait_if_peer_failed(error)
        outcome = explain(error)
        print(f"error: {printable(outcome.reason)}", file=sys.stderr)
        raise SystemExit(2 if outcome.status in ("invalid", "skipped") else status) from None
