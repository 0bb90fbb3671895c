"""A process that does a command's jobs one after another, and keeps its parked copy between them.

It ends when its standard input closes, and takes all below it along.
"""

import contextlib
import os
import queue
import shutil
import sys
import threading
from dataclasses import asdict

import psutil

from trainsweep.plan.scratch import SCRATCH_VARIABLE
from trainsweep.process.jobs import Channel, Failure, Job
from trainsweep.script.entry import do


def main() -> None:
    channel = Channel(int(sys.argv[1]))
    jobs: queue.SimpleQueue[Job] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(jobs,), daemon=True).start()
    try:
        while job := jobs.get():
            channel.send("started", pid=os.getpid())
            os.environ.update(job.environment)
            answer = do(job, channel)
            channel.send("failure" if isinstance(answer, Failure) else "answer", **asdict(answer))
            channel.send("done")
    finally:
        _end_descendants()


def _listen(jobs: queue.SimpleQueue[Job]) -> None:
    with os.fdopen(os.dup(0)) as lines:  # Python cannot exit while a thread holds sys.stdin
        for line in lines:
            jobs.put(Job.from_text(line))
    # A run that ends well kills its keeper, so this one was killed, and could not tidy up.
    _end_descendants()
    shutil.rmtree(os.environ.get(SCRATCH_VARIABLE, ""), ignore_errors=True)
    os._exit(0)


def _end_descendants() -> None:
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.kill()
