"""Ctrl-C, SIGTERM and SIGHUP: finished work is saved and children end, even if more follow."""

import contextlib
import math
import os
import signal
import time
from collections.abc import Iterator

# Windows has no SIGHUP.
ENDING_SIGNALS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]
_TIDYING_SECONDS = 10.0
_interrupted_at = -math.inf


class Terminated(KeyboardInterrupt):
    pass


class HungUp(Terminated):
    """The terminal has closed."""


def exit_status(interruption: KeyboardInterrupt) -> int:
    if isinstance(interruption, HungUp):
        return 128 + signal.SIGHUP
    return 128 + (signal.SIGTERM if isinstance(interruption, Terminated) else signal.SIGINT)


def interruption_by(number: int) -> KeyboardInterrupt:
    """What a handler raises for this signal."""
    global _interrupted_at
    _interrupted_at = time.monotonic()
    if number == signal.SIGINT:
        return KeyboardInterrupt()
    if number == signal.SIGTERM:
        return Terminated()
    # The shell and the kernel each send one, and the second would cut the clean-up short.
    signal.signal(number, signal.SIG_IGN)
    return HungUp()


@contextlib.contextmanager
def sigterm_interrupts() -> Iterator[None]:
    """Raise an interruption in the block on each of these signals, unless ignored, as under nohup.

    While one is being handled, the next would cut the saving short, so it is dropped for a while.
    """
    global _interrupted_at
    owner, _interrupted_at = os.getpid(), -math.inf

    def interrupt(number: int, _: object) -> None:
        if os.getpid() != owner:  # a forked child, such as a Pool's, ends as it usually would
            if number != signal.SIGINT:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
            raise KeyboardInterrupt
        if time.monotonic() > _interrupted_at + _TIDYING_SECONDS:
            raise interruption_by(number)

    numbers = signal.SIGINT, *ENDING_SIGNALS
    wanted = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, interrupt) for number in wanted}
    try:
        yield
    finally:
        for number, handler in before.items():
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, handler)
