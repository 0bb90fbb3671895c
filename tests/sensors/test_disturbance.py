"""Telling what others took from what a training did to itself."""

import subprocess
import sys

import pytest

from trainsweep.sensors import containers
from trainsweep.sensors.checkup import load_findings
from trainsweep.sensors.disturbance import Counters, between, load_now


def causes(cores, own, others, *, seconds=2, stolen=0, quota=None, beside=0, throttled=0):
    start = Counters(0, cores, 0, 0, quota, (0, 0, 0))
    container = (own + beside) * seconds, 20, 20 * throttled
    end = Counters(seconds, cores, (own + others) * seconds, stolen * seconds, quota, container)
    return " ".join(between(start, end, own * seconds).causes)


@pytest.mark.parametrize(
    ("load", "cause"),
    [
        ({"cores": 2, "own": 1, "others": 1}, "other processes used 1.0 of its 2 cores"),
        ({"cores": 16, "own": 15, "others": 1}, "1.0 of its 16 cores"),
        ({"cores": 2, "own": 1.4, "others": 0, "stolen": 0.6}, "host took 30%"),
        (
            {"cores": 64, "own": 1, "others": 1, "quota": 2, "beside": 1, "throttled": 0.8},
            "container's 2",
        ),
    ],
)
def test_what_others_take_is_a_disturbance(load, cause):
    assert cause in causes(**load)


@pytest.mark.parametrize(
    "load",
    [
        {"cores": 2, "own": 1.98, "others": 0.02},  # more workers than cores
        {"cores": 64, "own": 2, "others": 9, "quota": 2, "throttled": 1},  # its own quota, used up
        {"cores": 16, "own": 3, "others": 2},  # with cores to spare
        {"cores": 2, "own": 1.5, "others": 0.5, "seconds": 0.05},  # too short to count
    ],
)
def test_a_trainings_own_doing_and_idle_cores_are_none(load):
    assert not causes(**load)


def test_counters_that_cannot_be_read_give_null():
    found = between(Counters(0, 2, None, None), Counters(1, 2, None, None), 1)
    assert (found.other_cpu_cores, found.stolen_cpu_share, found.throttled_share) == (None,) * 3


def test_a_busy_process_shows_in_the_load_before_a_run():
    code = "print(flush=True)\nwhile True: pass"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as busy:
        busy.stdout.readline()
        load = load_now()
        busy.kill()
    if load is None:
        pytest.skip("this system has no counters of CPU time")
    assert load[0] > 0.3
    assert [bool(f.remedy) for at in ((1, 2), (0.1, 2), (1, 16)) for f in load_findings(at)] == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/job",
            {
                "job/memory.max": 900,
                "job/memory.current": 500,
                "job/memory.stat": "inactive_file 100",
            },
        ),
        (
            "4:memory:/job",
            {"memory/memory.limit_in_bytes": 700, "memory/memory.usage_in_bytes": 200},
        ),
    ],
    ids=["v2", "v1"],
)
def test_available_memory_keeps_within_a_containers_limit(tmp_path, membership, files):
    for name, text in (files | {"cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert containers.available_memory(tmp_path, tmp_path / "cgroup") == 500
