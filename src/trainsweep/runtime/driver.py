"""Calls into the CUDA driver for which torch has no function."""

from __future__ import annotations

import ctypes

_NOT_INITIALIZED = 3
_SCHEDULING, _BLOCKING_SYNC = 7, 4  # among a context's flags


def cuda_has_started() -> bool:
    """Whether this process has started CUDA, which a forked child could then not use."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    code: int = driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int()))
    return code != _NOT_INITIALIZED


def sleeps_on_sync(gpu: int) -> bool:
    return _context_flags(gpu) & _SCHEDULING == _BLOCKING_SYNC


def sleep_on_sync(gpu: int, on: bool) -> None:
    """Choose how every wait for this GPU passes. From CUDA 11, its context may be in use."""
    flags = _context_flags(gpu) & ~_SCHEDULING | _BLOCKING_SYNC * on
    ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxSetFlags_v2(gpu, flags)


def _context_flags(gpu: int) -> int:
    flags, active = ctypes.c_uint(), ctypes.c_int()
    state = ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxGetState
    state(gpu, ctypes.byref(flags), ctypes.byref(active))
    return flags.value
