"""Ctrl-C, SIGTERM and SIGHUP during `train`, held back until the weights are whole."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator

from trainsweep.signals import ENDING_SIGNALS, exit_status, interruption_by
from trainsweep.training.group import Group


class Interruption:
    """Raises the first signal at once, or after the block under `held`. A second never waits.

    Only the first rank stops by itself. The others go on, so that it can finish its step.
    """

    def __init__(self, group: Group) -> None:
        self._group, self._pid = group, os.getpid()
        self._asked: KeyboardInterrupt | None = None
        self._holding = False

    @contextlib.contextmanager
    def handled(self) -> Iterator[None]:
        """Handle the signals in the block. After one, any error counts as that interruption."""
        wanted = [
            n for n in (signal.SIGINT, *ENDING_SIGNALS) if signal.getsignal(n) != signal.SIG_IGN
        ]
        before = {number: signal.signal(number, self._on_signal) for number in wanted}
        report = sys.unraisablehook
        # Python drops what is raised in a fork hook or a finaliser. `held` raises it again.
        sys.unraisablehook = lambda lost: None if lost.exc_value is self._asked else report(lost)
        try:
            yield
        except Exception:
            if self._asked is None:
                raise
            raise self._asked from None  # the same signal ended a worker or a rank
        finally:
            sys.unraisablehook = report
            for number, handler in before.items():
                signal.signal(number, handler)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        self._holding = True
        try:
            yield
        finally:
            self._holding = False
        if self._asked is not None and not self._group.rank:
            raise self._asked

    def _on_signal(self, number: int, _: object) -> None:
        if os.getpid() != self._pid:  # a forked child: Ctrl-C is its parent's to handle
            if number != signal.SIGINT:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
            return
        again = self._asked is not None
        self._asked = interruption_by(number)
        if again or not (self._holding or self._group.rank):
            raise self._asked
        if self._group.rank:
            status = exit_status(self._asked)
            threading.Thread(target=self._end_after_first_rank, args=[status], daemon=True).start()

    def _end_after_first_rank(self, status: int) -> None:
        """End this rank, which NCCL would leave waiting for the first."""
        self._group.wait_until_first_is_gone()
        os._exit(status)
