"""SIGTERM and SIGHUP, handled as Ctrl-C is: finished work is saved, and children end."""

import contextlib
import os
import signal
from collections.abc import Iterator
from typing import NoReturn

# Windows has no SIGHUP.
ENDING_SIGNALS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]


class Terminated(KeyboardInterrupt):
    pass


class HungUp(Terminated):
    """The terminal has closed."""


def exit_status(interruption: KeyboardInterrupt) -> int:
    if isinstance(interruption, HungUp):
        return 128 + signal.SIGHUP
    return 128 + (signal.SIGTERM if isinstance(interruption, Terminated) else signal.SIGINT)


def interruption_by(number: int) -> KeyboardInterrupt:
    """What a handler raises for this signal. After a SIGHUP, further ones are ignored."""
    if number == signal.SIGINT:
        return KeyboardInterrupt()
    if number == signal.SIGTERM:
        return Terminated()
    # The shell and the kernel each send one, and the second would cut the clean-up short.
    signal.signal(number, signal.SIG_IGN)
    return HungUp()


@contextlib.contextmanager
def sigterm_interrupts() -> Iterator[None]:
    """Raise `Terminated` in the block on SIGTERM or SIGHUP, unless ignored, as under nohup."""
    owner = os.getpid()

    def interrupt(number: int, _: object) -> NoReturn:
        if os.getpid() != owner:  # a forked child, such as a Pool's, ends as it usually would
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        raise interruption_by(number)

    wanted = [number for number in ENDING_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, interrupt) for number in wanted}
    try:
        yield
    finally:
        for number, handler in before.items():
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, handler)
