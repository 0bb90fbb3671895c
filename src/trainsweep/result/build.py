"""From a journal to a result: a pytest-benchmark file with one more top-level key."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import pytest_benchmark
from pytest_benchmark.stats import Stats

from trainsweep.result.journal import Journal, Trial

TEST_NODE = "benchmarks/test_training.py::test_training"

# How a reading is combined over trials, where the median would hide what one of them saw.
_FIRST = ("compile_seconds",)  # later trials find the cache warm
_NULL_IS_NEVER = ("epochs_to_target", "seconds_to_target", "wall_seconds_to_target")
_LARGEST = (
    "other_gpu_processes",
    "gpu_temperature_celsius",
    "skipped_updates",
    "gpu_leak_bytes_per_step",
    "host_leak_bytes_per_step",
)


def build_result(journal: Journal) -> dict[str, Any]:
    header = dict(journal.header)
    planned, commit, started = header.pop("cases"), header.pop("commit"), header.pop("datetime")
    by_case = defaultdict(list)
    for trial in journal.trials:
        by_case[trial.case].append(trial)
    measured, others, partial = [], [], False
    for case in planned:
        trials = by_case[case["name"]]
        good = [trial for trial in trials if trial.status == "ok"]
        bad = next((trial for trial in trials if trial.status != "ok"), None)
        partial |= bad is None and len(good) < header["scenario"]["repeats"]
        if good and bad is None:
            measured.append(_benchmark(case, good))
            continue
        others.append(
            {
                "name": case["name"],
                "params": case["params"],
                "status": bad.status if bad else "not_run",
                "reason": bad.reason if bad else "The run ended before this case.",
                "trials": [trial.seconds_per_sample for trial in good],
                "extra_info": _readings([bad] if bad else []),
            }
        )
    plan = [{"name": case["name"], "cell": case["cell"]} for case in planned]
    return {
        "machine_info": machine_info(header["machine"]),
        "commit_info": commit,
        "benchmarks": measured,
        "datetime": started,
        "version": pytest_benchmark.__version__,
        "trainsweep": {
            **header,
            "partial": partial and not journal.finished,
            "plan": plan,
            "not_ok": others,
        },
    }


def machine_info(machine: dict[str, Any]) -> dict[str, Any]:
    """The machine, under the names that pytest-benchmark's own tools look for."""
    return {
        "node": "",
        "system": machine["system"],
        "machine": machine["architecture"],
        "python_version": machine["python"],
        "cpu": {"brand_raw": machine["cpu"], "count": machine["cores"]},
        "gpu": machine["gpu"],
    }


def _benchmark(case: dict[str, Any], trials: Sequence[Trial]) -> dict[str, Any]:
    stats = Stats()
    for trial in trials:
        stats.update(trial.seconds_per_sample)
    readings = _readings(trials)
    for unit in ("flops", "tokens"):
        amount = readings.get(f"{unit}_per_sample")
        readings[f"{unit}_per_second"] = amount / stats.median if amount else None
    return {
        "group": case["params"]["workload"],
        "name": case["name"],
        "fullname": f"{TEST_NODE}[{case['name']}]",
        "params": case["params"],
        "param": case["name"],
        "extra_info": readings,
        "options": {},
        "stats": {**stats.as_dict(), "data": stats.data, "iterations": 1},
    }


def _readings(trials: Sequence[Trial]) -> dict[str, Any]:
    """Numbers are medians, with each trial's under `per_trial`. The rest is the median trial's."""
    by_speed = sorted(trials, key=lambda trial: trial.seconds_per_sample or 0)
    by_speed = by_speed[len(trials) // 2 :] + by_speed[: len(trials) // 2]
    combined: dict[str, Any] = {}
    per_trial = {}
    for name in dict.fromkeys(name for trial in trials for name in trial.readings):
        values = [trial.readings.get(name) for trial in trials]
        known = [value for trial in by_speed if (value := trial.readings.get(name)) is not None]
        combined[name] = known[0] if known else None
        if name == "throttling" and known:
            combined[name] = sorted(set().union(*known))
        elif name == "solo_step_seconds_each" and known:  # a device that lags does so every time
            combined[name] = [min(paces) for paces in zip(*known, strict=False)]
        elif known and all(type(value) in (int, float) for value in known):
            if name in _FIRST:
                combined[name] = values[0]
            elif name in _NULL_IS_NEVER:  # a median of the seeds that got there would flatter
                middle = statistics.median(math.inf if v is None else v for v in values)
                combined[name] = middle if middle < math.inf else None
            elif name in _LARGEST:
                combined[name] = max(known)
            elif len(set(known)) > 1:
                combined[name] = statistics.median(known)
            if len(set(values)) > 1:
                per_trial[name] = values
    notes = list(dict.fromkeys(note for trial in trials for note in trial.notes))
    return {**combined, "notes": notes, "per_trial": per_trial}
