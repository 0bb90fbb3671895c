"""A job as the ranks of DistributedDataParallel, launched by torchrun."""

import contextlib
import ctypes
import logging
import os
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Sequence

from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from trainsweep.errors import RankFailed
from trainsweep.process.failures import users_line
from trainsweep.process.jobs import PEER_GONE, Channel, Ranks
from trainsweep.sensors.machine import usable_cores
from trainsweep.signals import Terminated
from trainsweep.training.group import under_torchrun

_PR_SET_PDEATHSIG = 1


def launch(ranks: Ranks, command: Sequence[str]) -> None:
    """Run the command as each rank, under torchrun. Raises if any rank fails."""
    # torchrun would give each rank one thread, which is unfair to it against a single process.
    os.environ.setdefault("OMP_NUM_THREADS", str(max(usable_cores() // ranks.each_node, 1)))
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    place = ["--standalone", "--local-addr=127.0.0.1"]
    if ranks.nodes > 1:
        place = [f"--nnodes={ranks.nodes}", f"--node-rank={ranks.node}"]
        place += [f"--master-addr={ranks.host}", f"--master-port={ranks.port}"]
    try:
        torchrun.main([*place, f"--nproc-per-node={ranks.each_node}", "--no-python", *command])
    except ChildFailedError as error:
        # torchrun ends the other ranks with SIGTERM, and they are not the cause.
        rank, failure = min(
            error.failures.items(),
            key=lambda item: (item[1].exitcode == -signal.SIGTERM, item[1].timestamp),
        )
        raise RankFailed(rank, failure.exitcode) from None
    except SignalException as error:  # torchrun has ended its ranks by now
        raise Terminated if error.sigval == signal.SIGTERM else KeyboardInterrupt from None


def tie_to_launcher() -> None:
    """Make this rank die with its launcher. In a process group of its own, it would not."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def wait_if_peer_failed(error: BaseException) -> None:
    """Pause a rank that only lost its peer, so that the peer's own error is reported first."""
    if under_torchrun() and re.search(PEER_GONE, str(error)):
        time.sleep(10)


def report_stalls(channel: Channel, rank: int) -> None:
    """Report the user's line where this rank is stuck, since all ranks stop when one hangs."""

    def watch() -> None:
        told = None
        with contextlib.suppress(OSError):
            while True:
                time.sleep(0.5)
                place = None
                if time.monotonic() - channel.last_progress > 1:
                    frame = sys._current_frames()[threading.main_thread().ident or 0]
                    place = users_line("".join(traceback.format_stack(frame)), show_code=True)
                if place != told:
                    channel.send("stalled", rank=rank, place=(told := place))

    threading.Thread(target=watch, daemon=True).start()
