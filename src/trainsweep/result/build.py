"""From a journal to a result: a pytest-benchmark file with one more top-level key."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import pytest_benchmark
from pytest_benchmark.stats import Stats

from trainsweep.result.header import Document, PlannedCase, RunHeader
from trainsweep.result.journal import Journal, Trial
from trainsweep.result.limits import matmul_share
from trainsweep.result.readings import Readings, are_numbers, rates, reading_for

TEST_NODE = "benchmarks/test_training.py::test_training"


def build_result(journal: Journal) -> Document:
    planned, header = journal.header.cases, journal.header.to_document()
    _, commit, started = header.pop("cases"), header.pop("commit"), header.pop("datetime")
    by_case = defaultdict(list)
    for trial in journal.trials:
        by_case[trial.case].append(trial)
    measured, others, partial = [], [], False
    for case in planned:
        trials = by_case[case.name]
        good = [trial for trial in trials if trial.status == "ok"]
        bad = next((trial for trial in trials if trial.status != "ok"), None)
        partial |= bad is None and len(good) < header["scenario"]["repeats"]
        if good and bad is None:
            measured.append(_benchmark(case, good, journal.header))
            continue
        outcome = {
            "status": bad.status if bad else "not_run",
            "reason": bad.reason if bad else "The run ended before this case.",
            "trials": [trial.seconds_per_sample for trial in good],
            "extra_info": _readings([bad] if bad else []),
        }
        others.append({"name": case.name, "params": case.params, **outcome})
    partial = partial and not journal.finished
    plan = [{"name": case.name, "cell": case.cell} for case in planned]
    return {
        "machine_info": machine_info(header["machine"]),
        "commit_info": commit,
        "benchmarks": measured,
        "datetime": started,
        "version": pytest_benchmark.__version__,
        "trainsweep": {**header, "partial": partial, "plan": plan, "not_ok": others},
    }


def machine_info(machine: Mapping[str, Any]) -> Document:
    """The machine, under the names that pytest-benchmark's own tools look for."""
    return {
        "node": "",
        "system": machine["system"],
        "machine": machine["architecture"],
        "python_version": machine["python"],
        "cpu": {"brand_raw": machine["cpu"], "count": machine["cores"]},
        "gpu": machine["gpu"],
    }


def _benchmark(case: PlannedCase, trials: Sequence[Trial], header: RunHeader) -> Document:
    stats = Stats()
    for trial in trials:
        stats.update(trial.seconds_per_sample)
    readings = _readings(trials)
    readings |= rates(readings, stats.median)
    amp, on_gpu = case.params.get("amp", "off"), bool(header.machine.get("gpu"))
    readings["matmul_share"] = matmul_share(header.limits or {}, amp, readings, on_gpu=on_gpu)
    return {
        "group": case.params["workload"],
        "name": case.name,
        "fullname": f"{TEST_NODE}[{case.name}]",
        "params": case.params,
        "param": case.name,
        "extra_info": readings,
        "options": {},
        "stats": {**stats.as_dict(), "data": stats.data, "iterations": 1},
    }


def _readings(trials: Sequence[Trial]) -> Readings:
    """Combine each reading over the trials. Numbers that varied are also under `per_trial`."""
    by_speed = sorted(trials, key=lambda trial: trial.seconds_per_sample or 0)
    by_speed = by_speed[len(trials) // 2 :] + by_speed[: len(trials) // 2]
    combined, per_trial = {}, {}
    for name in dict.fromkeys(name for trial in trials for name in trial.readings):
        values = [trial.readings.get(name) for trial in trials]
        if combine := reading_for(name, values).over_trials:
            combined[name] = combine(values)
        else:
            of_median = (trial.readings.get(name) for trial in by_speed)
            combined[name] = next((value for value in of_median if value is not None), None)
        if (are_numbers(values) or name == "disturbed") and len(set(values)) > 1:
            per_trial[name] = values
    notes = list(dict.fromkeys(note for trial in trials for note in trial.notes))
    return {**combined, "notes": notes, "per_trial": per_trial}
