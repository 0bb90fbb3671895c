"""Keeping a forked child from freeing the hook's CUDA objects.

A child cannot use its parent's CUDA, and aborts if a destructor calls it.
"""

from __future__ import annotations

import ctypes
import os
from typing import Any

import torch


def never_free(value: Any) -> None:
    """Give it a reference that nothing owns. A variable's would go when Python exits."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


class Event(torch.cuda.Event):
    """An event that only its own process destroys, since the program's iterators hold some."""

    def __init__(self, **_: Any) -> None:
        self._pid = os.getpid()

    # The defaults outlive the module's names, which Python clears as it exits.
    def __del__(
        self,
        getpid: Any = os.getpid,
        keep: Any = ctypes.pythonapi.Py_IncRef,
        pointer: Any = ctypes.py_object,
    ) -> None:
        if getpid() != self._pid:
            keep(pointer(self))
