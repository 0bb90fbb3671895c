"""Tasks as a Slurm job array, through submitit: submitted, followed, retried once, cancelled."""

import contextlib
import io
import os
import shutil
import subprocess
import sys
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from trainsweep.cluster.store import EDITED, Store
from trainsweep.errors import InputError
from trainsweep.process.jobs import python_command
from trainsweep.result.privacy import scrub
from trainsweep.textfile import warn

_ATTEMPTS = 2
_POLL_SECONDS = (0.5, 10.0)  # the queue is asked less often the longer it takes
_MOST_SILENT_POLLS = 30
_FORMAT = "--format=%j %K %t %F %r"  # name, place in the array, state, id and reason
_NEVER_STARTS = ("PartitionConfig", "PartitionNodeLimit", "PartitionTimeLimit", "BadConstraints")
# sbatch lets these variables overrule the options of a job's script. The first group would make
# jobs that cannot be followed. Each of the second is hidden only where its option is given.
_OVERRULING = ("JOB_NAME", "ARRAY_INX", "OUTPUT", "ERROR", "WAIT", "SIGNAL", "TIMELIMIT")
_OVERRULING_OPTION = {
    "partition": "PARTITION",
    "constraint": "CONSTRAINT",
    "gpus_per_node": "GPUS_PER_NODE",
}


@dataclass(frozen=True)
class Resources:
    partition: str | None
    gpus: int
    cpus: int | None
    minutes: int
    constraint: str | None


def require_slurm() -> None:
    if not find_spec("submitit"):
        raise InputError("--on slurm needs submitit: pip install submitit.")
    if missing := [name for name in ("sbatch", "squeue", "scancel") if not shutil.which(name)]:
        raise InputError(f"--on slurm needs Slurm, and {missing[0]} is not on PATH.")


def _ask_slurm(*command: str) -> str | None:
    """Run squeue or scancel without the user's own filters. Returns None if it fails."""
    variables = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
    if cluster := variables.get("SBATCH_CLUSTERS"):  # the jobs went there
        variables["SLURM_CLUSTERS"] = cluster
    done = subprocess.run(
        command, env=variables, capture_output=True, text=True, errors="replace", check=False
    )
    return None if done.returncode else done.stdout


@contextlib.contextmanager
def _hidden_variables(*names: str) -> Iterator[None]:
    hidden = {name: os.environ.pop(name) for name in names if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)


class Queue:
    """The run's job arrays. Names are stored before submission, so a resumed run finds them."""

    def __init__(self, store: Store, resources: Resources) -> None:
        self._store, self._resources = store, resources
        self._arrays: dict[str, list[str]] = store.read("arrays") if store.has("arrays") else {}
        self._explained: set[tuple[str, str]] = set()

    def finish(self, tasks: Sequence[str], *, show_progress: bool) -> None:
        """Submit tasks, and wait until each is done or lost twice, or the input was edited."""
        pause, silent, shown = _POLL_SECONDS[0], 0, -1
        while True:
            queued = self._queued()  # first: a task that ends in between must not look lost
            done = self._store.names()
            left = [task for task in tasks if task not in done]
            silent = silent + 1 if queued is None else 0
            if not left or EDITED in done:
                return
            if silent > _MOST_SILENT_POLLS:
                raise InputError("squeue does not answer. The jobs go on: rerun with --resume.")
            if queued is not None:
                attempts = Counter(task for array in self._arrays.values() for task in array)
                lost = [task for task in left if task not in queued and attempts[task] < _ATTEMPTS]
                if lost:
                    self._submit(lost)
                elif queued.isdisjoint(left):
                    return
                if show_progress and shown != len(left):
                    shown = len(left)
                    print(f"[{len(tasks) - len(left)}/{len(tasks)}] jobs done", file=sys.stderr)
            time.sleep(pause)
            pause = min(pause * 1.05, _POLL_SECONDS[1])

    def cancel(self) -> None:
        """Cancel all jobs and forget them, so that they do not count as failed attempts."""
        for name in self._arrays:
            if _ask_slurm("scancel", f"--name={name}") is None:
                warn([f"scancel failed, so jobs may still run. Try: scancel --name={name}"])
        self._arrays = {}
        self._store.write("arrays", {})

    def last_error(self, task: str) -> str:
        for name, tasks in reversed(self._arrays.items()):
            if task in tasks:
                index = f"_{tasks.index(task)}" if len(tasks) > 1 else ""
                for log in (self._store.folder / "logs" / name).glob(f"*{index}_0_log.err"):
                    line = log.read_text(errors="replace").strip().rpartition("\n")[2]
                    return scrub(line)[-300:]  # in this order, since half a path looks like none
        return ""

    def _queued(self) -> set[str] | None:
        if not self._arrays:
            return set()
        names = f"--name={','.join(self._arrays)}"
        # Without --all, jobs in hidden partitions are left out.
        listed = _ask_slurm("squeue", "--all", "--noheader", "--array", _FORMAT, names)
        if listed is None:
            return None
        rows = (line.split(maxsplit=4) for line in listed.splitlines())
        jobs = [row for row in rows if row and row[0] in self._arrays]  # and no cluster's title
        if jobs and all(job[2] == "PD" for job in jobs):
            self._explain_wait(*jobs[0][3:])
        return {self._arrays[job[0]][int(job[1]) if job[1].isdecimal() else 0] for job in jobs}

    def _explain_wait(self, job: str, reason: str = "None") -> None:
        if reason != "None" and (job, reason) not in self._explained:
            self._explained.add((job, reason))
            advice = " It cannot start: check --cpus, --gpus, --time and --partition."
            ending = advice if reason in _NEVER_STARTS else ""
            print(f"Job {job} is pending: {reason}.{ending}", file=sys.stderr)

    def _submit(self, tasks: list[str]) -> None:
        import submitit

        name, resources = f"trainsweep-{uuid.uuid4().hex[:10]}", self._resources
        self._arrays[name] = tasks
        self._store.write("arrays", self._arrays)
        options: dict[str, Any] = {
            "partition": resources.partition,
            "constraint": resources.constraint,
            "gpus_per_node": resources.gpus,
            "cpus_per_task": resources.cpus,
        }
        options = {key: value for key, value in options.items() if value}
        overruling = [*_OVERRULING, *(v for k, v in _OVERRULING_OPTION.items() if k in options)]
        # Given cores and no task count, srun starts as many copies as fit the cores that the job
        # got, which may be a whole node's. Some releases also do not pass the job's cores on.
        step = ["--ntasks=1", *([f"--cpus-per-task={resources.cpus}"] if resources.cpus else [])]
        executor = submitit.SlurmExecutor(self._store.folder / "logs" / name, max_num_timeout=0)
        executor.update_parameters(
            job_name=name,
            time=resources.minutes,
            array_parallelism=len(tasks),
            signal_delay_s=10,
            ntasks_per_node=1,
            srun_args=step,
            **options,
        )
        folder = str(self._store.folder.resolve())
        commands = [python_command("trainsweep.cluster.node", folder, task) for task in tasks]
        try:
            with (
                _hidden_variables(*(f"SBATCH_{name}" for name in overruling)),
                contextlib.redirect_stderr(io.StringIO()),  # it prints what it then raises
            ):
                executor.map_array(subprocess.call, commands)
        except RuntimeError as error:
            del self._arrays[name]
            self._store.write("arrays", self._arrays)
            reason = " ".join(str(error).split())[:400]
            raise InputError(f"Slurm refused the job: {reason}") from None
