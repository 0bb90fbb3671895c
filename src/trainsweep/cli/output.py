"""Standard output and error that can close or fill up without ending the command."""

import contextlib
import errno
import io
import os
import sys
from collections.abc import Iterator
from typing import Any

from trainsweep.errors import InputError

# The reader has gone, as with `| head`. Windows reports that as EINVAL.
_UNWANTED = (errno.EPIPE, errno.ECONNRESET, errno.EINVAL)


class _Outlet(io.BufferedIOBase):
    """Passes bytes on to a stream. After a failure it keeps the error, and drops the rest."""

    def __init__(self, stream: io.TextIOWrapper) -> None:
        self._stream, self.name = stream, stream.name
        self.failure: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            self._stream.buffer.write(data)
            self._stream.buffer.flush()
        except OSError as error:
            self.failure = error
            _discard(self.fileno())  # or Python's own flush at exit would fail, with status 120
        return len(data)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._stream.fileno()

    def isatty(self) -> bool:
        return self._stream.isatty()


@contextlib.contextmanager
def guarded_output() -> Iterator[None]:
    """Let the block finish its work and keep its exit status, whatever becomes of its output.

    If standard output was wanted and could not be written, an `InputError` follows the block.
    """
    with _guarded("stderr", 2), _guarded("stdout", 1) as outlet:
        yield
    if outlet and outlet.failure and outlet.failure.errno not in _UNWANTED:
        raise InputError(f"cannot write to standard output: {outlet.failure.strerror}.")


@contextlib.contextmanager
def _guarded(name: str, descriptor: int) -> Iterator[_Outlet | None]:
    if getattr(sys, name) is None:  # closed from the start, so the next file would get its number
        _discard(descriptor)
        setattr(sys, name, os.fdopen(descriptor, "w", closefd=False))
    stream = getattr(sys, name)
    if not isinstance(stream, io.TextIOWrapper):
        yield None
        return
    outlet = _Outlet(stream)
    guarded = io.TextIOWrapper(
        outlet,
        stream.encoding,
        "backslashreplace",
        line_buffering=stream.line_buffering,
        write_through=stream.write_through,
    )
    setattr(sys, name, guarded)
    try:
        yield outlet
    finally:
        guarded.flush()
        setattr(sys, name, stream)


def _discard(descriptor: int) -> None:
    """Point a file descriptor at the null device."""
    null = os.open(os.devnull, os.O_WRONLY)
    if null != descriptor:
        os.dup2(null, descriptor)
        os.close(null)
    os.set_inheritable(descriptor, True)
