"""Keeping the host a short way ahead of the GPU, asleep if it is asked to be."""

import time

import torch

_STRIDE_SECONDS = (0.008, 0.032)
_MAX_STRIDE = 64


class Pacer:
    """Every few steps, records an event and waits for the one before it.

    The GPU always has a stride of work queued, so it never idles for this. The wait is where
    `sleep_on_sync` acts: without it the host fills CUDA's launch queue, and spins there. The stride
    follows the step time, so that quick steps wake the host rarely and slow ones do not pile up.
    """

    def __init__(self, device: torch.device, *, sleep: bool) -> None:
        self._on_gpu = device.type == "cuda"
        self._device = device
        self.sleeps = sleep
        self._stride = 1
        self._steps = 0
        self._last_event: torch.cuda.Event | None = None
        self._last_time = 0.0

    def after_step(self) -> None:
        self._steps += 1
        if not self._on_gpu or self._steps < self._stride:
            return
        previous, self._last_event = self._last_event, self._record()
        if previous is not None:
            previous.synchronize()
        now = time.perf_counter()
        if now - self._last_time < _STRIDE_SECONDS[0]:
            self._stride = min(self._stride * 2, _MAX_STRIDE)
        elif now - self._last_time > _STRIDE_SECONDS[1]:
            self._stride = max(self._stride // 2, 1)
        self._steps, self._last_time = 0, now

    def before_blocking_call(self) -> None:
        """Sleep until the GPU is idle, if asked to: PyTorch's next call would spin instead."""
        if self.sleeps:
            self.wait()

    def wait(self) -> None:
        """Return once the device has done all that was asked of it."""
        if self._on_gpu:
            self._record().synchronize()

    def _record(self) -> torch.cuda.Event:
        event = torch.cuda.Event(blocking=self.sleeps)
        event.record(torch.cuda.current_stream(self._device))
        return event
