"""Whose the processes on a GPU are, and whether they work. The GPU and the clock are scripted."""

from types import SimpleNamespace

import pytest

from trainsweep.sensors import neighbours

DESKTOP, JOB, MPS, TRIAL, HELPER = 1, 2, 3, 10, 11
NAMES = {DESKTOP: "desktop", JOB: "job", MPS: "nvidia-cuda-mps-server"}


class Machine:
    uuid = "a"

    def __init__(self):
        self.now, self.offset, self.listed, self.load = 0.0, 0, [], lambda seconds: 0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds

    def utilization(self):
        return self.load(self.now)

    def processes(self):
        return [(pid + self.offset, None) for pid in self.listed]

    def trial(self, before, during, after=None, *, set_up=1.0, own=(TRIAL, HELPER)):
        """What was found, and the seconds that finding it took. CUDA starts half way in set-up."""
        self.listed = before
        watch = neighbours.NeighbourWatch(self)
        for tick in range(10):
            self.listed = before if tick < 5 else during
            self.sleep(set_up / 10)
            watch._read_load()
        watch.look(SimpleNamespace(pids=lambda: set(own), size=len(own)), timed=True)
        self.listed, ended = before if after is None else after, self.now
        return watch.found(), self.now - ended


@pytest.fixture(params=[0, 1000], ids=["own ids", "the host's ids"])
def machine(request, monkeypatch):
    machine = Machine()
    machine.offset = request.param
    monkeypatch.setattr(neighbours, "time", machine)
    monkeypatch.setattr(neighbours, "_found_busy", {})
    monkeypatch.setattr(neighbours, "in_host_namespace", lambda: False)
    monkeypatch.setattr(neighbours, "label", lambda pid: NAMES.get(pid, "something else"))
    monkeypatch.setattr(neighbours.NeighbourWatch, "_follow_set_up", lambda self: None)
    return machine


def name(machine, pid):
    return f"pid {pid + machine.offset}" if machine.offset else NAMES[pid]


@pytest.mark.parametrize("tail", [0, 0.3, 0.7])
def test_an_idle_process_is_named_and_costs_nothing_while_our_last_trial_shows(machine, tail):
    machine.load = lambda seconds: 3 if tail <= seconds < 0.85 else 100
    found, waited = machine.trial([DESKTOP], [DESKTOP, TRIAL])
    assert (found.names, found.cause, waited) == ((name(machine, DESKTOP),), None, 0)


def test_our_last_trial_may_show_only_after_an_idle_reading(machine):
    machine.load = lambda seconds: 100 * (0.15 < seconds < 0.45)
    found, waited = machine.trial([DESKTOP], [DESKTOP, TRIAL])
    assert (found.cause, waited) == (None, 0)


def test_where_our_last_trial_hides_all_of_the_set_up_it_waits_for_an_idle_reading(machine):
    machine.load = lambda seconds: 100 * (seconds < 0.5)
    found, waited = machine.trial([DESKTOP], [DESKTOP, TRIAL], set_up=0.2)
    assert (found.cause, waited) == (None, pytest.approx(0.3, abs=0.06))


def test_a_busy_process_is_waited_for_once_and_stops_counting_when_it_rests(machine):
    machine.load = lambda seconds: 60
    (first, waited), (second, again) = (machine.trial([JOB], [JOB, TRIAL]) for _ in range(2))
    assert first.cause == second.cause == f"another process used its GPU: {name(machine, JOB)}"
    assert (waited > 1, again) == (True, 0)
    machine.load = lambda seconds: 0
    assert machine.trial([JOB], [JOB, TRIAL])[0].cause is None


def test_a_process_that_works_in_bursts_counts(machine):
    machine.load = lambda seconds: 100 * (seconds % 0.5 > 0.25)
    assert machine.trial([JOB], [JOB, TRIAL], set_up=2)[0].cause


def test_our_own_processes_do_not_count_nor_does_one_of_the_last_trial(machine):
    machine.load = lambda seconds: 100
    found, waited = machine.trial([9], [TRIAL, HELPER], [])
    assert (found.names, found.cause, waited) == ((), None, 0)


def test_our_warm_up_is_not_blamed_on_a_server_that_hides_us(machine):
    machine.load = lambda seconds: 100 * (seconds > 0.5)
    assert machine.trial([MPS], [MPS])[0].cause is None


def test_a_process_that_arrives_counts(machine):
    assert machine.trial([], [TRIAL, JOB], [JOB])[0].cause.endswith(name(machine, JOB))
    assert machine.trial([], [TRIAL, JOB], [], own=[TRIAL])[0].cause


def test_where_the_load_cannot_be_read_a_process_counts_and_the_doubt_is_said(machine):
    machine.load = lambda seconds: None
    assert "may have used" in machine.trial([JOB], [JOB, TRIAL])[0].cause


@pytest.mark.parametrize("machine", [0], indirect=True)
def test_an_mps_server_that_starts_for_us_does_not_count(machine):
    assert machine.trial([], [TRIAL, MPS], [MPS])[0].cause is None
