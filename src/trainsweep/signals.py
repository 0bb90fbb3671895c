"""SIGTERM, handled as Ctrl-C is: finished work is saved, and children end."""

import contextlib
import os
import signal
from collections.abc import Iterator
from typing import NoReturn


class Terminated(KeyboardInterrupt):
    pass


def exit_status(interruption: KeyboardInterrupt) -> int:
    return 128 + (signal.SIGTERM if isinstance(interruption, Terminated) else signal.SIGINT)


@contextlib.contextmanager
def sigterm_interrupts() -> Iterator[None]:
    owner = os.getpid()

    def interrupt(*_: object) -> NoReturn:
        if os.getpid() != owner:  # a forked child, such as a Pool's, ends as it usually would
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)
        raise Terminated

    before = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
