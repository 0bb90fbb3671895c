"""What cannot run on a GPU is recorded with its cause, and the rest of the run goes on."""

import json
from types import SimpleNamespace

import pytest

import trainsweep
from tests.support.commands import ENVIRONMENT, spawn

pytestmark = pytest.mark.cuda

WORKLOAD = """
import itertools, torch
from trainsweep import Settings, Workload

def workload(device, quirk="none"):
    calls, steps = itertools.count(), itertools.count()
    def collate(samples):
        if quirk == "host_collate":
            return [torch.cat([torch.zeros(0, 2), torch.zeros(1, 2), *(s[:1] for s in samples)])]
        if quirk == "no_tensor":
            return [len(samples)]
        x = torch.cat([sample[:1] for sample in samples])
        odd = next(calls) % 2
        extra = {
            "more_fields": [x] * odd,
            "other_type": [x.long() if odd else x],
            "text": [["word"] * len(x)],
        }
        return [x, *extra.get(quirk, [])]
    def loss(model, batch):
        if quirk == "text":
            batch[1].count("word")
        if quirk == "waits_when_captured" and torch.cuda.is_current_stream_capturing():
            batch[0].sum().item()
        if quirk == "too_large_when_captured" and torch.cuda.is_current_stream_capturing():
            torch.empty(2**40, device=device)
        at_the_edge = quirk == "fits_once" and len(batch[0]) == 64 and next(steps)
        if at_the_edge or quirk == "never_fits":
            torch.empty(2**40, device=device)
        return model(batch[0]).square().mean()
    def optimizer(parameters, **options):
        if quirk == "closure":
            return torch.optim.LBFGS(parameters)
        rate = torch.tensor(1e-3, device=device) if quirk in ("tensor_rate", "cycle") else 1e-3
        kind = torch.optim.Adam if quirk == "cycle" else torch.optim.SGD
        return kind(parameters, lr=rate, **options)
    def cycle(optimizer):
        return torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=100)
    model = torch.nn.Linear(2, 1)
    if quirk == "unused_lazy":
        model.unused = torch.nn.LazyLinear(1)
    ragged = [torch.ones(1 + n % 2, 2) for n in range(64)]
    return Workload(model=model, dataset=ragged, collate=collate, loss=loss,
                    optimizer=optimizer, scheduler=cycle if quirk == "cycle" else None,
                    baseline=Settings(batch_size=4))
"""
GRAPH = {"cuda_graph": True}
# For each quirk: the settings that it clashes with, the status, and words of the reason.
REFUSALS = {
    "host_collate": ({"data_on": "device"}, "skipped", "collate fails on samples that are on"),
    "no_tensor": ({"pin_memory": True}, "skipped", "no tensor to pin"),
    "no_convolution": ({"cudnn_benchmark": True}, "skipped", "has no convolution"),
    "more_fields": (GRAPH, "skipped", "its number of fields"),
    "other_type": (GRAPH, "skipped", "a field's type"),
    "text": (GRAPH, "skipped", "reads strings"),
    "waits_when_captured": (GRAPH, "skipped", "cannot capture this step"),
    "too_large_when_captured": (GRAPH, "out_of_memory", "Out of memory"),
    "closure": (GRAPH, "skipped", "evaluates the loss again"),
    "tensor_rate": (GRAPH, "skipped", "Also set fused_optimizer"),
    "cycle": (GRAPH | {"fused_optimizer": True}, "skipped", "which the scheduler changes"),
    "never_fits": ({"batch_size": "max"}, "out_of_memory", "Out of memory"),
    "unused_lazy": ({"parallel": "dp"}, "skipped", "lazy module that never runs"),
    "dp_graph": (GRAPH | {"parallel": "dp"}, "skipped", "cannot capture DataParallel"),
    "dp_compile": ({"compile": True, "parallel": "dp"}, "skipped", "compile does not reach"),
    "dp_of_two": ({"parallel": "dp", "devices": 2}, "skipped", "this machine has 1"),
    "ddp_of_two": ({"parallel": "ddp", "devices": 2}, "skipped", "It needs 2 GPUs"),
}


def run(folder, grids, **variables):
    (folder / "mine.py").write_text(WORKLOAD)
    lines = ['workload = "mine.py"', "min_time = 0.05", "repeats = 1"]
    for grid in grids:
        lines += ["[[grid]]", *(f"{key} = {json.dumps(value)}" for key, value in grid.items())]
    (folder / "s.toml").write_text("\n".join(lines))
    done = spawn("run", "s.toml", "--out=r.json", cwd=folder, **variables)
    assert "Traceback" not in done.stderr, done.stderr
    return SimpleNamespace(done=done, table=trainsweep.load(folder / "r.json"))


@pytest.fixture(scope="module")
def on_one_gpu(tmp_path_factory):
    grids = [{"args.quirk": quirk, **settings} for quirk, (settings, _, _) in REFUSALS.items()]
    first = ENVIRONMENT.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    grids += [{"parallel": "dp"}, {"tf32": True}, {"args.quirk": "fits_once", "batch_size": "max"}]
    return run(tmp_path_factory.mktemp("refusals"), grids, CUDA_VISIBLE_DEVICES=first)


@pytest.mark.parametrize("quirk", REFUSALS)
def test_each_clash_is_recorded_with_its_cause(on_one_gpu, quirk):
    (row,) = on_one_gpu.table[on_one_gpu.table["args.quirk"] == quirk].itertuples()
    _, status, cause = REFUSALS[quirk]
    assert (row.status, cause in row.reason) == (status, True), row.reason


def test_the_other_cases_are_measured_and_dp_on_one_gpu_is_called_overhead(on_one_gpu):
    measured = on_one_gpu.table[on_one_gpu.table.status == "ok"]
    _, replicated, tf32, _ = measured.itertuples()
    assert "shows overhead, not scaling" in replicated.notes
    assert tf32.tf32


def test_max_steps_back_from_a_batch_that_fits_only_at_first(on_one_gpu):
    (row,) = on_one_gpu.table[on_one_gpu.table["args.quirk"] == "fits_once"].itertuples()
    assert row.status == "ok"
    assert 60 <= row.batch_size_used < 64


def test_asking_for_a_hidden_gpu_is_an_error(tmp_path):
    done = spawn("run", "smoke", "--device=cuda", cwd=tmp_path, CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, "it finds no usable GPU" in done.stderr) == (2, True)


def test_trials_run_where_an_import_has_already_started_cuda(tmp_path):
    """A forked child could not use the GPU then."""
    hook = "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)"
    (tmp_path / "sitecustomize.py").write_text(hook)
    started = run(tmp_path, [], PYTHONPATH=f"{ENVIRONMENT['PYTHONPATH']}:{tmp_path}")
    (row,) = started.table.itertuples()
    assert (row.status, row.peak_memory_bytes > 0) == ("ok", True)
