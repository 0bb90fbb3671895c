"""The entry point of a Slurm job. It may run twice: its journal is renamed only once complete."""

import os
import sys
from dataclasses import asdict, replace
from pathlib import Path

from trainsweep.cluster.store import EDITED, PLAN, SharedPlan, Store, trials_of_task
from trainsweep.errors import Edited, InputError
from trainsweep.plan.sources import edited_files, hash_files
from trainsweep.result.header import differences_across_machines
from trainsweep.result.journal import SUFFIX, Journal
from trainsweep.run.limits import limits_for
from trainsweep.run.runner import Runner
from trainsweep.run.under_pytest import run_pytest
from trainsweep.sensors.machine import usable_cores


def main() -> None:
    store, task = Store(Path(sys.argv[1])), sys.argv[2]
    if task in store.names():
        return
    try:
        with Runner(store.request()) as runner:
            if task == PLAN:
                store.write(PLAN, asdict(_plan(runner, store)))
            else:
                _measure(runner, store, int(task))
    except Edited as error:
        store.write(EDITED, str(error))
    except InputError as error:
        if task == PLAN:
            store.write(PLAN, {"error": str(error)})
        elif edited := edited_files(store.plan().files):
            store.write(EDITED, f"{', '.join(edited)} changed after the run was submitted.")
        else:  # perhaps this node alone is at fault, and then a retry mends it
            sys.exit(f"error: {error}")


def _plan(runner: Runner, store: Store) -> SharedPlan:
    """Plan on a node: the machine that submits may have no GPU, and baselines can depend on one."""
    plan, keyword = runner.plan, store.read("request")["keyword"]
    cases = run_pytest(runner, keyword, collect_only=True).selected if keyword else plan.cases
    files, warnings = hash_files([plan.scenario.source]), list(plan.warnings)
    for target in plan.targets.values():
        files |= target.facts.files
    granted = os.environ.get("SLURM_CPUS_ON_NODE", "")
    if granted.isdecimal() and int(granted) < usable_cores():
        warnings.append(
            f"Slurm grants a job {granted} of a node's cores here, but does not confine it: the"
            f" trials can use {usable_cores()}."
        )
    first = (
        c for c in cases if c.settings.batch_size == "max" or (c.workload.command and not c.cell)
    )
    sized = [runner.trial(case, 0) for case in first]
    return SharedPlan(plan.header(cases), files, warnings, sized)


def _measure(runner: Runner, store: Store, task: int) -> None:
    shared, plan = store.plan(), runner.plan
    planned, by_id = shared.header, {case.id: case for case in plan.cases}
    if words := differences_across_machines(planned, plan.header([]), "cases"):
        raise Edited(f"{words} changed after the run was submitted.")
    if missing := [case.name for case in planned.cases if case.name not in by_id]:
        raise InputError(f"this node does not have the case {missing[0]}. Try --constraint.")
    for trial in shared.sized:
        runner.remember(trial)
    own = trials_of_task(task, len(planned.cases), plan.scenario.repeats)
    cases = [by_id[planned.cases[index].name] for index, _ in own]
    limits = limits_for(runner, [by_id[case.name] for case in planned.cases])
    header = replace(plan.header(list(dict.fromkeys(cases))), limits=limits)
    journal = Journal.create(store.folder / f".{task}-{header.run_id}{SUFFIX}", header)
    for case, (_, number) in zip(cases, own, strict=True):
        journal.append(runner.trial(case, number, check=number == 0))
    journal.path.replace(store.folder / f"{task}{SUFFIX}")
