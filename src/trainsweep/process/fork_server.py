"""A process that imports torch once, never touches CUDA, and forks a child for each job.

It ends when its standard input closes, and takes its child with it. So nothing outlives a run,
even one that was killed.
"""

import contextlib
import gc
import os
import pkgutil
import select
import shutil
import signal
import sys
import threading

from trainsweep.plan.scratch import SCRATCH_VARIABLE
from trainsweep.process.jobs import Channel, Job, python_command
from trainsweep.runtime.driver import cuda_has_started
from trainsweep.sensors.processes import ProcessTree


def main() -> None:
    descriptor = int(sys.argv[1])
    channel = Channel(descriptor)
    line = sys.stdin.readline()
    # Some imports ask whether CUDA is available, and the usual way of asking starts it.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    pkgutil.resolve_name(Job.from_text(line).entry)
    from trainsweep.process import child

    del os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"]
    gc.collect()  # or each child would soon do it, in the middle of its timing
    can_fork = threading.active_count() == 1 and not cuda_has_started()
    scratch: set[str] = set()
    with contextlib.suppress(BrokenPipeError):
        while line:
            job = Job.from_text(line)
            scratch |= {path for name, path in job.environment.items() if name == SCRATCH_VARIABLE}
            pid = os.fork()
            if pid == 0:
                os.setsid()
                os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
                if not can_fork:
                    os.execv(sys.executable, python_command(child.__name__, str(descriptor), line))
                child.execute(job, channel)
            _follow(pid, channel)
            line = sys.stdin.readline()
    # A run that ends well kills its fork server, so this one was killed, and could not tidy up.
    for folder in scratch:
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)  # tearing torch down takes a second


def _follow(pid: int, channel: Channel) -> None:
    code = None
    try:
        channel.send("started", pid=pid)
        code = _wait(pid)
    finally:
        if code is None:  # ranks have process groups of their own
            ProcessTree(pid).kill()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)  # loader workers, if the child could not end them
    if code is not None:
        channel.send("exited", code=code)


def _wait(pid: int) -> int | None:
    """The child's exit code, or None if the run has gone."""
    while True:
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status)
        if select.select([sys.stdin], [], [], 0.05)[0]:
            return None
