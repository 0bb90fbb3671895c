"""Sending the training's running totals, a few times a second and at each turn that it takes."""

from __future__ import annotations

from collections import deque
from typing import Any

import torch

from trainsweep.hook.forks import Event
from trainsweep.hook.link import Link, Tick, rank

TICK_SECONDS = 0.2
_LEAST_SECONDS_BETWEEN_SENDS = 0.1
_TICKS_IN_AN_EVENT = 10

Stamped = tuple[Tick, Any]
"""A tick, and the CUDA event that tells when the GPU got there."""


class Ticks:
    def __init__(self, link: Link) -> None:
        self._link = link
        self.gpu: torch.device | None = None
        """Where it is set, ticks have the GPU's times, which are later than the host's."""
        self.latest: Tick | None = None
        self.waiting: deque[Stamped] = deque()
        self._sent: Stamped | None = None
        self._sent_at = 0.0

    def stamp(self, tick: Tick) -> Stamped:
        if self.gpu is None or torch.cuda.is_current_stream_capturing():
            return tick, None
        event = Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.gpu))
        return tick, event

    def add(self, stamped: Stamped) -> None:
        if self.latest is None or stamped[0].seconds > self.latest.seconds:
            self.latest = stamped[0]
            self.waiting.append(stamped)

    def send(self, now: float, *, finally_: bool = False) -> None:
        """Send the ticks that the GPU has reached. Only `finally_` does it wait for the rest."""
        if now - self._sent_at < _LEAST_SECONDS_BETWEEN_SENDS and not finally_:
            return
        if self.gpu is not None and torch.cuda.is_current_stream_capturing():
            return
        ready = []
        while self.waiting:
            tick, event = self.waiting[0]
            if event is not None and finally_:
                event.synchronize()
            elif event is not None and not event.query():
                break
            if event is not None and self._sent and self._sent[1] is not None:
                seconds = self._sent[0].seconds + self._sent[1].elapsed_time(event) / 1000
                tick = tick._replace(seconds=seconds)
            self.waiting.popleft()
            self._sent, self._sent_at = (tick, event), now
            ready.append(tick)
        for begin in range(0, len(ready), _TICKS_IN_AN_EVENT):
            self._link.send("ticks", rank=rank(), ticks=ready[begin : begin + _TICKS_IN_AN_EVENT])
