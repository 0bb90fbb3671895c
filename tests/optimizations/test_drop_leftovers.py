"""Each leftover is named at its line. A trial takes it out, and a real run where that is safe."""

import contextlib
import ctypes
import gc
import linecache
import os
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.support.waste import same_as_alone, step, trained

ON = {"drop_leftovers": True}


def train(kind, device="cpu", seen=None):
    seen, dtype = {} if seen is None else seen, torch.float64 if kind == "float64" else None
    maker, model = (nn.Linear(n, m, dtype=dtype).to(device) for n, m in ((16, 16), (16, 1)))
    loader, held_out = (DataLoader(torch.randn(n, 16, dtype=dtype), 4, True) for n in (32, 8))
    weights = [
        *model.parameters(),
        *([] if kind in ("gradients", "by hand") else maker.parameters()),
    ]
    optimizer, losses = torch.optim.SGD(weights, 0.01), []
    if kind == "blocking":
        os.environ["CUDA_LAUNCH_BLOCKING"] = "1"
    with torch.autograd.set_detect_anomaly(kind == "anomaly"):
        for _ in range(2):
            model.train(), maker.train()
            for x in range(8) if kind == "iterator" else loader:
                x = next(iter(loader)) if kind == "iterator" else x
                losses.append(step(optimizer, model(maker(x.to(device))).square().mean()))
                seen["anomaly"] = torch.is_anomaly_enabled()
                if kind == "clean_up":
                    gc.collect()
                if kind == "synchronize":
                    torch.cuda.synchronize()
                if kind == "by hand":
                    for weight in maker.parameters():
                        weight.data -= 0.01 * weight.grad
            model.eval()
            for x in held_out:
                with torch.set_grad_enabled(kind in ("validation", "saliency")):
                    score = model(x.to(device))
                seen["validation"] = score.requires_grad
                if kind == "saliency":
                    score.sum().backward()
    seen["gradients"] = maker.weight.grad is not None
    return losses


def line_of(waste):
    return linecache.getline(*waste["place"])


@pytest.mark.parametrize(
    ("kind", "code"),
    [
        ("anomaly", "set_detect_anomaly"),
        ("clean_up", "gc.collect"),
        ("validation", "score = model"),
        ("iterator", "next(iter"),
        ("gradients", "loss.backward"),
        ("float64", "model(maker"),
    ],
)
def test_watch_names_it_and_nothing_else(kind, code, tmp_path):
    waste = trained(tmp_path, partial(train, kind), {}, "watch").waste
    assert list(waste) == [kind]
    assert code in line_of(waste[kind])


@pytest.mark.parametrize("kind", ["tidy", "saliency", "by hand"])
def test_nothing_is_claimed_of_a_script_that_needs_its_work(kind, tmp_path):
    assert not trained(tmp_path, partial(train, kind), {}, "describe").waste


@pytest.mark.parametrize("kind", ["anomaly", "validation", "gradients"])
def test_a_trial_takes_it_out_and_a_real_run_only_what_is_safe(kind, tmp_path):
    plain, seen = trained(tmp_path, partial(train, kind), {}, "describe"), {}
    script = partial(train, kind, seen=seen)
    trial = trained(tmp_path, script, ON, "time", evidence=plain.evidence)
    assert (trial.value, seen[kind], bool(trial.run.notes)) == (
        plain.value,
        False,
        kind != "anomaly",
    )
    assert trained(tmp_path, script, ON).value == plain.value
    assert seen[kind] == (kind != "anomaly")


def test_a_script_that_skips_a_batch_by_anomaly_detection_still_does(tmp_path):
    def script():
        model, losses = nn.Linear(2, 1), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for scale in (1, 1, 1, float("nan"), 1, 1):
            with contextlib.suppress(RuntimeError), torch.autograd.set_detect_anomaly(True):
                losses.append(step(optimizer, model(torch.ones(2) * scale).square().sum()))
        return losses

    assert len(same_as_alone(tmp_path, script, "drop_leftovers").value) == 5


@pytest.mark.filterwarnings("ignore:Error detected in")
def test_it_also_skips_a_batch_whose_nan_reaches_no_weight(tmp_path):
    def script():
        model, losses = nn.Linear(2, 1), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with torch.autograd.set_detect_anomaly(True):
            for floor in (1, 1, 1, 0, 1, 1):
                hidden = (model(torch.ones(2)) - 100).relu() * 0 + floor
                try:
                    losses.append(step(optimizer, hidden.sqrt().sum()))
                except RuntimeError:
                    continue
        return losses

    assert len(same_as_alone(tmp_path, script, "drop_leftovers").value) == 5


def test_a_nan_that_the_script_does_not_catch_still_ends_it(tmp_path):
    def script():
        model = nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        try:
            with torch.autograd.set_detect_anomaly(True):
                for scale in (1, 1, float("nan")):
                    step(optimizer, model(torch.ones(2) * scale).square().sum())
        except RuntimeError as error:
            return str(error)

    assert "run without drop_leftovers" in trained(tmp_path, script, ON).value


def head_only(use, edit="cost.backward()"):
    model, x = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 1)), torch.randn(4, 16)
    opt = torch.optim.SGD(model[1].parameters(), 0.01)
    for _ in range(6):
        model.zero_grad()
        cost = model(x).square().mean()
        exec(edit)
        use(model)
        opt.step()
    return cost.item(), model[0].weight.grad is None


@pytest.mark.parametrize(
    "use",
    [
        lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.1),
        lambda model: [own.data.sub_(0.01 * own.grad.sign()) for own in model[0].parameters()],
    ],
    ids=["clipping", "by hand"],
)
def test_gradients_that_count_without_an_optimizer_are_not_named(use, tmp_path):
    assert not trained(tmp_path, partial(head_only, use), {}, "watch").waste


def test_the_edit_for_unused_gradients_has_the_scripts_names(tmp_path):
    found = trained(tmp_path, partial(head_only, id), {}, "watch")
    edited = trained(tmp_path, partial(head_only, id, found.waste["gradients"]["code"]))
    assert edited.value == (found.value[0], True)


def test_a_trial_keeps_one_iterator(tmp_path):
    script = partial(train, "iterator")
    evidence = trained(tmp_path, script, {}, "describe").evidence
    assert trained(tmp_path, script, ON, "time", evidence=evidence).run.training_pass.delivered == 8
    same_as_alone(tmp_path, script, "drop_leftovers", 0)


def test_a_clean_up_in_each_step_runs_once(tmp_path, monkeypatch):
    calls, collect = [], gc.collect
    monkeypatch.setattr(gc, "collect", lambda: calls.append(collect()))
    trained(tmp_path, partial(train, "clean_up"), ON)
    assert 1 <= len(calls) <= 2


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["blocking", "synchronize"])
def test_what_makes_the_host_wait_is_named_on_a_gpu(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "0")
    waste = trained(tmp_path, partial(train, kind, "cuda"), {}, "watch").waste
    assert kind in line_of(waste[kind]).lower()


def test_cuda_never_sees_its_blocking_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "0")
    trained(tmp_path, partial(train, "blocking"), ON)
    (getenv := ctypes.CDLL(None).getenv).restype = ctypes.c_char_p
    assert (os.environ["CUDA_LAUNCH_BLOCKING"], getenv(b"CUDA_LAUNCH_BLOCKING")) == ("1", b"0")


def test_each_call_of_a_long_updates_closure_is_a_step(tmp_path):
    def script():
        model, x, calls = (
            nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1)),
            torch.randn(64, 2),
            [],
        )
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=40, tolerance_change=0)

        def closure():
            optimizer.zero_grad()
            calls.append((model(x) - x[:, :1].sin()).square().mean())
            calls[-1].backward()
            return calls[-1]

        optimizer.step(closure)
        return len(calls)

    found = trained(tmp_path, script, {}, "watch")
    assert found.run.steps == found.value > 30
