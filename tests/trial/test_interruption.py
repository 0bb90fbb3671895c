"""A signal during `train` that lands where Python cannot raise."""

import signal
import sys
from types import SimpleNamespace

import pytest

from trainsweep.signals import HungUp
from trainsweep.trial.interruption import Interruption


def test_ctrl_c_in_a_finaliser_prints_nothing_and_stops_the_next_step(monkeypatch):
    class Interrupted:
        def __del__(self):
            signal.getsignal(signal.SIGTERM)(signal.SIGINT, None)

    printed, interruption = [], Interruption(SimpleNamespace(rank=0))
    monkeypatch.setattr(sys, "unraisablehook", printed.append)
    with interruption.handled():
        Interrupted()
        with pytest.raises(KeyboardInterrupt), interruption.held():
            pass
    assert printed == []


def test_a_closed_terminal_lets_the_step_end_although_it_signals_twice():
    interruption, steps = Interruption(SimpleNamespace(rank=0)), []

    def step():
        with interruption.handled(), interruption.held():
            signal.raise_signal(signal.SIGHUP)
            signal.raise_signal(signal.SIGHUP)
            steps.append("whole")

    before = signal.signal(signal.SIGHUP, lambda *_: None)
    with pytest.raises(HungUp):
        step()
    signal.signal(signal.SIGHUP, before)
    assert steps == ["whole"]
