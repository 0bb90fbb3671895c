"""What a Slurm job does. It writes one file, atomically, so it is safe to run twice."""

import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from trainsweep.cluster.store import PLAN, Store, trials_of_task
from trainsweep.errors import InputError
from trainsweep.measure.bench import Bench
from trainsweep.measure.front import run_pytest
from trainsweep.measure.runner import Runner
from trainsweep.plan.cases import Case
from trainsweep.plan.settings import from_flat, to_flat
from trainsweep.plan.workloads import WorkloadRef


def main() -> None:
    store, task = Store(Path(sys.argv[1])), sys.argv[2]
    if store.has(task):
        return
    try:
        with Bench(store.request()) as bench:
            store.write(
                task, _plan(bench, store) if task == PLAN else _measure(bench, store, int(task))
            )
    except InputError as error:
        if task != PLAN:  # perhaps this node alone is at fault, and then a retry mends it
            sys.exit(f"error: {error}")
        store.write(PLAN, {"error": str(error)})


def _plan(bench: Bench, store: Store) -> dict[str, Any]:
    """On a node: the machine that submits may have no GPU, and baselines can depend on one."""
    keyword = store.read("request")["keyword"]
    cases = run_pytest(bench, keyword, collect_only=True).selected if keyword else bench.cases
    return {
        "header": bench.header(cases),
        "warnings": bench.warnings,
        "cases": [{"workload": asdict(c.workload), "settings": to_flat(c.settings)} for c in cases],
    }


def _measure(bench: Bench, store: Store, task: int) -> dict[str, Any]:
    plan, own = store.read(PLAN), bench.header([])
    for key in ("scenario", "code"):
        if own[key] != plan["header"][key]:
            raise InputError(f"the {key} has changed since the run was submitted.")
    cases = [Case(WorkloadRef(**c["workload"]), from_flat(c["settings"])) for c in plan["cases"]]
    runner, trials = Runner(bench, cases=cases), []
    for index, number in trials_of_task(task, len(cases), bench.scenario.repeats):
        trial = runner.trial(cases[index], number)
        trials.append(
            asdict(replace(trial, status="failed") if trial.status == "invalid" else trial)
        )
    return {"node": {key: own[key] for key in ("machine", "label", "data")}, "trials": trials}
