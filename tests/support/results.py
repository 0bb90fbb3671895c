"""Results with chosen timings, built through the real journal code."""

import json
import uuid

from trainsweep.plan.cases import case_id
from trainsweep.plan.settings import Settings, from_flat, to_flat
from trainsweep.result.build import build_result
from trainsweep.result.journal import Journal, Trial
from trainsweep.result.read import parse_result

BASELINE = {"batch_size": 64, "num_workers": 4}
MACHINE = {
    "gpu": "Test GPU",
    "gpus": ["Test GPU"],
    "cpu": "Test CPU",
    "cores": 16,
    "usable_cores": 16,
    "torch": "2.11.0",
    "driver": "580",
    "system": "Linux",
    "architecture": "x86_64",
    "python": "3.12.0",
}


def case(rates, cell=None, workload="net", **readings):
    """`rates` is each trial's samples per second, or a status. A list of readings is by trial."""
    return {"rates": rates, "cell": cell or {}, "workload": workload, "readings": readings}


def around(rate, spread=0.01):
    return [rate * (1 - spread), rate, rate * (1 + spread)]


def document(*cases, baseline=BASELINE, machine=None, commit="a" * 40, **header):
    planned, trials = [], []
    for entry in cases:
        settings = to_flat(from_flat(baseline | entry["cell"]))
        name = case_id(entry["workload"], settings)
        params = {"workload": entry["workload"], **settings}
        planned.append({"name": name, "params": params, "cell": entry["cell"]})
        rates = entry["rates"]
        for number, rate in enumerate([rates] if isinstance(rates, str) else rates):
            readings = {
                key: value[number] if isinstance(value, list) else value
                for key, value in entry["readings"].items()
            }
            if isinstance(rate, str):
                outcome = {"status": rate, "reason": f"It was {rate}."}
            else:
                outcome = {"status": "ok", "seconds_per_sample": 1 / rate}
            notes = [readings.pop("note")] if "note" in readings else []
            trials.append(
                Trial(case=name, number=number, readings=readings, notes=notes, **outcome)
            )
    workloads = list(dict.fromkeys(entry["workload"] for entry in cases))
    repeats = max((trial.number + 1 for trial in trials), default=1)
    whole = {
        "format": 1,
        "run_id": uuid.uuid4().hex[:12],
        "datetime": "2026-01-01T00:00:00+00:00",
        "label": "test",
        "scenario": {"name": "test", "repeats": repeats, "workloads": workloads},
        "machine": MACHINE | (machine or {}),
        "commit": {"id": commit, "dirty": False},
        "data": {w: {"kind": "generated", "size": 50_000, "fingerprint": "f"} for w in workloads},
        "baselines": {w: to_flat(Settings(**baseline)) for w in workloads},
        "cases": planned,
    }
    return build_result(Journal(None, whole | header, trials))


def result(*cases, file="test.json", **options):
    return parse_result(document(*cases, **options), file)


def save(path, *cases, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document(*cases, **options)))
    return path
