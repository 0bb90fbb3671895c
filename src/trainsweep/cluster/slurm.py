"""Tasks as a Slurm job array, through submitit: submitted, followed, retried once, cancelled."""

import contextlib
import io
import shutil
import subprocess
import sys
import time
import uuid
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from trainsweep.cluster.store import EDITED, Store
from trainsweep.errors import InputError
from trainsweep.process.jobs import python_command

_ATTEMPTS = 2
_POLL_SECONDS = (0.5, 10.0)  # the queue is asked less often the longer it takes
_MOST_SILENT_POLLS = 30
_NEVER_STARTS = ("PartitionConfig", "PartitionNodeLimit", "PartitionTimeLimit", "BadConstraints")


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
            subprocess.run(["scancel", f"--name={name}"], capture_output=True, check=False)
        self._arrays = {}
        self._store.write("arrays", {})

    def last_error(self, task: str) -> str:
        for name, tasks in reversed(self._arrays.items()):
            if task in tasks:
                index = f"_{tasks.index(task)}" if len(tasks) > 1 else ""
                for log in (self._store.folder / "logs" / name).glob(f"*{index}_0_log.err"):
                    return log.read_text(errors="replace").strip().rpartition("\n")[2][-300:]
        return ""

    def _queued(self) -> set[str] | None:
        if not self._arrays:
            return set()
        names = f"--name={','.join(self._arrays)}"
        asked = ["squeue", "--noheader", "--array", "--format=%j %K %t %F %r", names]
        done = subprocess.run(asked, capture_output=True, text=True, check=False)
        if done.returncode:
            return None
        jobs = [line.split(maxsplit=4) for line in done.stdout.splitlines()]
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
        executor = submitit.SlurmExecutor(self._store.folder / "logs" / name, max_num_timeout=0)
        executor.update_parameters(
            job_name=name,
            time=resources.minutes,
            array_parallelism=len(tasks),
            signal_delay_s=10,
            **{key: value for key, value in options.items() if value},
        )
        folder = str(self._store.folder.resolve())
        commands = [python_command("trainsweep.cluster.node", folder, task) for task in tasks]
        try:
            with contextlib.redirect_stderr(io.StringIO()):  # it prints what it then raises
                executor.map_array(subprocess.call, commands)
        except RuntimeError as error:
            del self._arrays[name]
            self._store.write("arrays", self._arrays)
            reason = " ".join(str(error).split())[:400]
            raise InputError(f"Slurm refused the job: {reason}") from None
