"""Results with chosen timings, built through the real journal code."""

import itertools
import json
import uuid

from trainsweep.plan.cases import case_id
from trainsweep.plan.settings import Settings, from_flat, to_flat
from trainsweep.result.build import build_result
from trainsweep.result.header import RunHeader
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
    return build_result(Journal(None, RunHeader.from_document(whole | header), trials))


def result(*cases, file="test.json", **options):
    return parse_result(document(*cases, **options), file)


def save(path, *cases, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document(*cases, **options)))
    return path


NO_GPU = {"gpu": None, "gpus": []}
TUNED = {"data_on": "device", "transform_on": "device", "num_workers": 0}
GRAPH = TUNED | {"fused_optimizer": True, "cuda_graph": True}


def on_gpu(rate, cell, busy, waiting, cores, **readings):
    """Invented figures in the shape of a GPU's, to exercise tables and plots."""
    timeline = {
        "seconds": [0.2 * n for n in range(1, 11)],
        "gpu_utilization": [busy] * 10,
        "cpu_cores": [cores * (1 + 0.05 * (n % 3)) for n in range(10)],
    }
    return case(
        around(rate, 0.02 if busy < 80 else 0.004),
        cell,
        gpu_utilization=busy,
        data_wait_share=waiting,
        cpu_cores=cores,
        peak_memory_bytes=(200 + cell.get("batch_size", 64) + 150 * ("data_on" in cell)) * 2**20,
        energy_joules_per_sample=(100 + 3 * busy) / rate,
        timeline=timeline,
        **readings,
    )


def gpu_run(host=1.0, gpu=1.0):
    """`host` scales the cases that the host holds back, and `gpu` the others."""
    asleep = GRAPH | {"sleep_on_sync": True}
    bf16 = asleep | {"amp": "bf16", "channels_last": True, "cudnn_benchmark": True}
    return [
        on_gpu(17_000 * host, {}, 22 * host, 0.4, 3.4),
        on_gpu(17_100 * host, {"num_workers": 8}, 22 * host, 0.3, 3.6),
        on_gpu(22_000 * host, {"pin_memory": True}, 29 * host, 0.2, 4.6),
        on_gpu(30_000 * host, {"batch_size": 256}, 20 * host, 0.7, 4.4),
        on_gpu(18_500 * host, {"accumulation_steps": 4}, 15 * host, 0.5, 4),
        on_gpu(15_000 * host, {"amp": "fp16"}, 20 * host, 0.2, 3),
        on_gpu(6_000 * host, {"parallel": "dp"}, 10 * host, 0.1, 2, overhead_only=True),
        on_gpu(33_000 * host, TUNED, 42 * host, 0, 1),
        on_gpu(38_000 * host, TUNED | {"fused_optimizer": True}, 40 * host, 0, 1),
        on_gpu(107_000 * gpu, GRAPH, 100, 0, 1, sm_activity=55),
        on_gpu(107_100 * gpu, asleep, 100, 0, 0.13, sm_activity=55),
        on_gpu(151_000 * gpu, bf16, 100, 0, 0.18),
        on_gpu(175_000 * gpu, bf16 | {"compile": True}, 100, 0, 0.19, compile_seconds=30),
        case("out_of_memory", {"batch_size": 65536}),
    ]


def on_devices(count, **readings):
    each = {"solo_step_seconds_each": (0.1,) * count, "gpu_utilization_each": (90,) * count}
    cell = {"parallel": "ddp", "devices": count}
    return case(around(90 * count), cell, devices_used=count, **each, **readings)


def scaling_run():
    """On 1, 2 and 8 devices, with a target score that the last does not reach."""
    return result(
        case(around(100), scores=(0.7,), seconds_to_target=[90, 100, 130]),
        on_devices(1, scores=(0.7,), seconds_to_target=[100, 110, 120]),
        on_devices(2, scores=(0.7,), seconds_to_target=[50, 55, 60]),
        on_devices(8, scores=(0.5,), seconds_to_target=None),
        scenario={"repeats": 3, "target": 0.6, "max_epochs": 5},
    )


def save_foreign(path, **medians):
    """A file as pytest-benchmark writes it for another project."""
    entries = [{"name": name, "stats": {"median": time}} for name, time in medians.items()]
    path.write_text(json.dumps({"benchmarks": entries}))
    return path


def large_grid():
    """300 cases."""
    axes = {
        "num_workers": [4, 0, 1, 2, 8],
        "batch_size": [64, 16, 256, 1024, 4096],
        "amp": ["off", "fp16", "bf16"],
        "accumulation_steps": [1, 4],
        "pin_memory": [False, True],
    }
    cases = []
    for values in itertools.product(*axes.values()):
        cell = dict(zip(axes, values, strict=True))
        workers, size, amp, steps, pinned = values
        rate = (
            500 * (workers + 0.7) * size**0.4 * (1.2 if pinned else 1) * (1 + len(amp) / 50) + steps
        )
        full = size == 4096 and amp == "off"
        cases.append(
            case("out_of_memory", cell) if full else on_gpu(rate, cell, 30, 0.5, workers + 1)
        )
    return cases


def suite_run(label="test", speed=1, joules=1, suite="gpu-1", last=None):
    """The document of a suite of two workloads. `last` is a status for its last case."""
    cases = [
        case(around(rate * speed), cell, name, energy_joules_per_sample=joules)
        for name, own in (("a", 100), ("b", 400))
        for rate, cell in ((own, {}), (3 * own, {"amp": "bf16"}))
    ]
    cases[-1]["rates"] = last or cases[-1]["rates"]
    limits = {"matmul_flops_per_second": {"fp32": speed * 1e13}, "launch_seconds": 5e-6}
    scenario = {"name": "hardware", "repeats": 3, "workloads": ["a", "b"], "suite": suite}
    return document(*cases, label=label, scenario=scenario, limits=limits)
