"""What a Slurm job does. It writes one file, atomically, so it is safe to run twice."""

import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from trainsweep.cluster.store import EDITED, PLAN, Store, trials_of_task
from trainsweep.errors import Edited, InputError
from trainsweep.plan.cases import Case
from trainsweep.plan.settings import from_flat, to_flat
from trainsweep.plan.sources import edited_files, hash_files
from trainsweep.plan.workloads import WorkloadRef
from trainsweep.result.merging import machine_key
from trainsweep.run.plan import Bench
from trainsweep.run.runner import Runner
from trainsweep.run.under_pytest import run_pytest
from trainsweep.sensors.machine import usable_cores


def main() -> None:
    store, task = Store(Path(sys.argv[1])), sys.argv[2]
    if store.has(task):
        return
    try:
        with Bench(store.request()) as bench:
            store.write(
                task, _plan(bench, store) if task == PLAN else _measure(bench, store, int(task))
            )
    except Edited as error:
        store.write(EDITED, str(error))
    except InputError as error:
        if task == PLAN:
            store.write(PLAN, {"error": str(error)})
        elif edited := edited_files(store.read(PLAN)["files"]):
            store.write(EDITED, f"{', '.join(edited)} changed after the run was submitted.")
        else:  # perhaps this node alone is at fault, and then a retry mends it
            sys.exit(f"error: {error}")


def _plan(bench: Bench, store: Store) -> dict[str, Any]:
    """On a node: the machine that submits may have no GPU, and baselines can depend on one."""
    keyword = store.read("request")["keyword"]
    cases = run_pytest(bench, keyword, collect_only=True).selected if keyword else bench.cases
    files = hash_files([bench.scenario.source])
    for facts in bench.facts.values():
        files |= facts.files
    granted = os.environ.get("SLURM_CPUS_ON_NODE", "")
    if granted.isdecimal() and int(granted) < usable_cores():
        bench.warnings.append(
            f"Slurm grants a job {granted} of a node's cores here, but does not confine it: the"
            f" trials can use {usable_cores()}."
        )
    return {
        "header": bench.header(cases),
        "files": files,
        "warnings": bench.warnings,
        "cases": [{"workload": asdict(c.workload), "settings": to_flat(c.settings)} for c in cases],
    }


def _measure(bench: Bench, store: Store, task: int) -> dict[str, Any]:
    plan, own = store.read(PLAN), bench.header([])
    _require_as_planned(own, plan["header"])
    cases = [Case(WorkloadRef(**c["workload"]), from_flat(c["settings"])) for c in plan["cases"]]
    runner, trials = Runner(bench, cases=cases), []
    for index, number in trials_of_task(task, len(cases), bench.scenario.repeats):
        trial = runner.trial(cases[index], number)
        trials.append(asdict(trial.as_recorded()))
    return {"node": {key: own[key] for key in ("machine", "label", "data")}, "trials": trials}


def _require_as_planned(own: dict[str, Any], planned: dict[str, Any]) -> None:
    # Generated samples may differ in their last bits on another kind of node.
    alike = machine_key(own["machine"]) == machine_key(planned["machine"])

    def parts(header: dict[str, Any]) -> dict[str, Any]:
        data = [facts if alike else facts["size"] for facts in header["data"].values()]
        return {"scenario": header["scenario"], "workload's code": header["code"], "data": data}

    for name, part in parts(own).items():
        if part != parts(planned)[name]:
            raise Edited(f"the {name} changed after the run was submitted.")
