"""`run --on slurm`: plan on a node, spread the trials, and gather them by kind of node."""

import shutil
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from trainsweep.cluster.slurm import Queue, Resources, require_slurm
from trainsweep.cluster.store import PLAN, Store, request_entry, task_count, trials_of_task
from trainsweep.errors import InputError
from trainsweep.measure.bench import Request, resolve_scenario
from trainsweep.result.build import build_result
from trainsweep.result.files import require_writable, strict_json, write_text
from trainsweep.result.journal import Journal, Trial
from trainsweep.result.merging import machine_key, path_for
from trainsweep.result.privacy import scrub
from trainsweep.result.saving import default_path, lock, set_aside
from trainsweep.textfile import printable

_SUFFIX = ".slurm"


def run_on_slurm(
    request: Request, keyword: str, resources: Resources
) -> tuple[list[Path], KeyboardInterrupt | None]:
    """The results that were written, and the interruption if there was one."""
    scenario = resolve_scenario(request, "default")
    require_slurm()
    entry = request_entry(request, keyword)
    path = request.out or _unfinished(entry, request.resume) or default_path(scenario.name, "slurm")
    require_writable(path)
    store = Store(path.with_name(path.name + _SUFFIX))
    if store.has("request") and not request.resume:
        raise InputError(f"{store.folder} holds an unfinished run. Add --resume, or remove it.")
    if store.has("request") and store.read("request") != entry:
        raise InputError(f"cannot resume {store.folder}: it was started with other options.")
    if request.resume and not store.has("request") and path.exists():
        raise InputError(f"{path} has no unfinished run to resume.")
    store.write("request", entry)
    held = lock(store.folder / "lock", f"another run is following {store.folder}.")
    queue, interruption = Queue(store, resources), None
    try:
        plan = _plan(store, queue)
        set_aside(path)
        count = task_count(len(plan["cases"]), plan["header"]["scenario"]["repeats"])
        queue.finish([str(task) for task in range(count)], _Progress())
    except KeyboardInterrupt as error:
        queue.cancel()
        interruption = error
    finally:
        held.close()
    documents = gather(store, None if interruption else queue) if store.has(PLAN) else []
    paths = []
    for document in documents:
        paths.append(
            path_for(path, document["trainsweep"]["machine"]) if len(documents) > 1 else path
        )
        write_text(paths[-1], strict_json(document, indent=1) + "\n")
    if len(documents) > 1:
        print(
            "warning: the nodes differ, so each kind has a result. Try --constraint.",
            file=sys.stderr,
        )
    if interruption is None:
        shutil.rmtree(store.folder, ignore_errors=True)
    return paths, interruption


def _unfinished(entry: dict[str, Any], resume: bool) -> Path | None:
    folders = sorted(
        Path("results").glob(f"*{_SUFFIX}"), key=lambda folder: -folder.stat().st_mtime
    )
    ours = (
        f
        for f in folders
        if resume and Store(f).has("request") and Store(f).read("request") == entry
    )
    return next((folder.with_suffix("") for folder in ours), None)


def _plan(store: Store, queue: Queue) -> dict[str, Any]:
    print("Waiting for a node to plan the cases.", file=sys.stderr)
    try:
        queue.finish([PLAN], lambda done, total: None)
        lost = {"error": f"the planning job was lost twice. {queue.last_error(PLAN)}"}
        plan: dict[str, Any] = store.read(PLAN) if store.has(PLAN) else lost
        if "error" in plan or not plan["cases"]:
            raise InputError(plan.get("error", "no case matches -k."))
    except InputError:
        shutil.rmtree(store.folder, ignore_errors=True)  # nothing was measured
        raise
    for warning in plan["warnings"]:
        print(f"warning: {printable(warning)}", file=sys.stderr)
    return plan


def gather(store: Store, queue: Queue | None) -> list[dict[str, Any]]:
    """Given the `queue`, the run is over, and a task without a file was lost."""
    header, done = store.read(PLAN)["header"], store.names()
    cases, repeats = header["cases"], header["scenario"]["repeats"]
    trials: dict[str, list[Trial]] = defaultdict(list)
    nodes, lost = {}, []
    for task in range(task_count(len(cases), repeats)):
        if str(task) in done:
            found = store.read(str(task))
            key = machine_key(found["node"]["machine"]) + strict_json(found["node"]["data"])
            nodes[key] = found["node"]
            trials[key] += [Trial(**trial) for trial in found["trials"]]
        elif queue is not None:
            reason = scrub(
                f"Its Slurm job was lost or cancelled twice. {queue.last_error(str(task))}".strip()
            )
            lost += [
                Trial(case=cases[index]["name"], number=number, status="failed", reason=reason)
                for index, number in trials_of_task(task, len(cases), repeats)
            ]
    return [
        build_result(Journal(store.folder, header | node, trials[key] + lost))
        for key, node in (nodes or ({"": {}} if lost else {})).items()
    ]


class _Progress:
    def __init__(self) -> None:
        self._shown = -1

    def __call__(self, done: int, total: int) -> None:
        if done != self._shown:
            self._shown = done
            print(f"[{done}/{total}] jobs done", file=sys.stderr)
