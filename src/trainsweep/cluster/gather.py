"""`run --on slurm`: plan on a node, spread the trials, and gather them by kind of node."""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

from trainsweep.cluster.slurm import Queue, Resources, require_slurm
from trainsweep.cluster.store import (
    EDITED,
    PLAN,
    Store,
    changed_options,
    request_entry,
    task_count,
    trials_of_task,
    unfinished_folder,
)
from trainsweep.errors import InputError
from trainsweep.result.build import build_result
from trainsweep.result.files import refuse_stream, remove_file, require_writable
from trainsweep.result.header import Document, differences_across_machines
from trainsweep.result.journal import Journal, Trial
from trainsweep.result.merging import ELSEWHERE, kind_of, write_kinds
from trainsweep.result.saving import default_path, drop_earlier, lock, set_aside
from trainsweep.run.request import Request, resolve_scenario
from trainsweep.signals import HungUp
from trainsweep.textfile import warn
from trainsweep.version import VERSION


def run_on_slurm(
    request: Request, keyword: str, resources: Resources
) -> tuple[list[Path], KeyboardInterrupt | None]:
    """Run the grid as Slurm jobs. Returns the result files, and the interruption if any."""
    if resources.gpus and request.device.lower() == "auto":
        request = replace(request, device="cuda")  # a job that lost its GPU must not use the CPU
    scenario = resolve_scenario(request, "default")
    require_slurm()
    store, path = _open(request, keyword, scenario.name)
    queue = Queue(store, resources)
    with lock(store.folder / "lock", f"another run is following {store.folder}."):
        store.remove(EDITED)
        try:
            tasks = _plan(store, queue)
            if not store.has("begun"):  # after that, what is there is this run's own
                set_aside(path)
                store.write("begun", True)
            queue.finish(tasks, show_progress=True)
        except HungUp as hangup:  # a dropped login is no wish to give up the places in the queue
            print("The jobs go on. Add --resume to follow them again.", file=sys.stderr)
            return [], hangup
        except KeyboardInterrupt as interruption:
            queue.cancel()
            if store.has(PLAN):
                return _write(gather(store, None), path), interruption
            shutil.rmtree(store.folder, ignore_errors=True)
            return [], interruption
        lost = set(tasks) - store.names()
        if lost and store.has(EDITED):
            queue.cancel()
            _write(gather(store, None), path)
            raise InputError(
                f"{store.read(EDITED)} The jobs are cancelled. Undo that and add --resume, or"
                f" remove {store.folder} to start afresh."
            )
        paths = _write(gather(store, queue), path)
        if lost:
            queue.cancel()
            logs = f"Their logs are in {store.folder}, and --resume tries them again."
            warn([f"{len(lost)} of {len(tasks)} jobs were lost. {logs}"])
    if not lost:
        shutil.rmtree(store.folder, ignore_errors=True)
        drop_earlier(path)
    return paths, None


def _open(request: Request, keyword: str, scenario: str) -> tuple[Store, Path]:
    """Create or resume the run's shared folder. Returns it, and the path of the result."""
    entry = request_entry(request, keyword)
    folder = unfinished_folder(request, keyword) if request.resume or request.out else None
    path = folder.with_suffix("") if folder else request.out or default_path(scenario, "slurm")
    refuse_stream(path)
    require_writable(path)
    store = Store.beside(path)
    if folder and not request.resume:
        raise InputError(f"{folder} holds an unfinished run. Add --resume, or remove it.")
    if folder and (changed := changed_options(store.read("request"), entry)):
        raise InputError(f"cannot resume {folder}: it was started with another {changed[0]}.")
    if request.resume and not folder and path.exists():
        raise InputError(f"{path} has no unfinished run to resume.")
    store.write("request", entry)
    return store, path


def _write(documents: list[Document], path: Path) -> list[Path]:
    paths = write_kinds(documents, path)
    if len(paths) > 1:
        remove_file(path)  # this run's own, from before it was resumed
        warn(["the nodes differ, so each kind has a partial result. Try --constraint."])
    return paths


def _plan(store: Store, queue: Queue) -> list[str]:
    """Have a node plan the cases. Returns the names of the tasks that will measure them."""
    print("Waiting for a node to plan the cases.", file=sys.stderr)
    try:
        queue.finish([PLAN], show_progress=False)
        lost = {"error": f"the planning job was lost twice. {queue.last_error(PLAN)}"}
        found: Document = store.read(PLAN) if store.has(PLAN) else lost
        if "error" in found or not found["header"]["cases"]:
            raise InputError(found.get("error", "no case matches -k."))
    except InputError:
        shutil.rmtree(store.folder, ignore_errors=True)  # nothing was measured
        raise
    plan = store.plan()
    if words := differences_across_machines(plan.header, replace(plan.header, version=VERSION)):
        raise InputError(f"cannot resume {store.folder}: {words} changed.")
    warn(plan.warnings)
    count = task_count(len(plan.header.cases), plan.header.scenario["repeats"])
    return [str(task) for task in range(count)]


def gather(store: Store, queue: Queue | None) -> list[Document]:
    """A result for each kind of node. With the `queue`, unfinished tasks count as lost."""
    header, done = store.plan().header, store.names()
    cases, repeats = header.cases, header.scenario["repeats"]
    kinds: dict[str, Journal] = {}
    lost: list[Trial] = []
    for task in range(task_count(len(cases), repeats)):
        if str(task) in done:
            own = store.journal(task)
            node = own.header
            whole = replace(
                header, machine=node.machine, label=node.label, data=node.data, limits=node.limits
            )
            kinds.setdefault(kind_of(node), Journal(own.path, whole)).trials += own.trials
        elif queue is not None:
            error = queue.last_error(str(task))
            reason = f"Its Slurm job was lost or cancelled twice. {error}".strip()
            lost += [
                Trial(case=cases[index].name, number=number, status="failed", reason=reason)
                for index, number in trials_of_task(task, len(cases), repeats)
            ]
    journals = list(kinds.values()) or ([Journal(store.folder, header)] if lost else [])
    documents = [build_result(replace(own, trials=own.trials + lost)) for own in journals]
    tried = {trial.case for own in journals for trial in own.trials}
    for case in (case for document in documents for case in document["trainsweep"]["not_ok"]):
        if case["status"] == "not_run" and case["name"] in tried:
            case["reason"] = ELSEWHERE
    return documents
