"""Keeping a frozen part's outputs, for just as long as it is frozen."""

import copy
import pickle
import time
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.support.waste import same_as_alone, step, trained
from trainsweep.runtime.caches import frozen_state
from trainsweep.runtime.caches.frozen_look import FrozenLook


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


class Timed(nn.Module):
    def forward(self, x):
        return x * (time.time_ns() > 0)


class Network(nn.Module):
    def __init__(self, kind):
        super().__init__()
        last = {"dropout": nn.Dropout(0.3), "mixes rows": Centred(), "clock": Timed()}.get(
            kind, nn.Tanh()
        )
        self.stem, self.norm, self.act = nn.Conv2d(3, 32, 5), nn.BatchNorm2d(32), nn.ReLU(True)
        self.body = nn.Sequential(nn.Conv2d(32, 32, 5), nn.AdaptiveAvgPool2d(1), nn.Flatten(), last)
        self.requires_grad_(kind == "teacher").train(kind in ("dropout", "batch norm"))
        self.norm.train(kind == "batch norm")
        self.head, self.kind = nn.Linear(32, 2), kind

    def forward(self, x):
        early = self.act(self.norm(self.stem(x)))
        features = self.body(early)
        return self.head(features + early.mean((2, 3)) if self.kind == "skip" else features)


def doubled(module, x, out):
    return 2 * out


def train(kind, device="cpu", epochs=4):
    data = TensorDataset(torch.randn(30, 3, 24, 24), torch.randint(2, (30,)))
    model, losses, loader = Network(kind).to(device), [], DataLoader(data, 8, True)
    is_teacher = kind in ("teacher", "average")
    student = nn.Linear(1728, 2).to(device) if is_teacher else model
    optimizer = torch.optim.SGD(student.parameters(), 0.01)
    shared = model.stem.bias.numpy() if kind == "through numpy" and device == "cpu" else None
    for epoch in range(epochs):
        if epoch > 1 and shared is not None:
            shared += 1
        if epoch == 2 and kind == "shared later":
            shared = model.stem.bias.cpu().numpy()
        if epoch == 2 and kind == "thaws":
            model.requires_grad_(True)
        if epoch == 2 and kind == "one value":
            model.stem.weight.data[0, 0, 0, 0] += 1
        if epoch == 2 and kind == "starts to train":
            model.train()
        if epoch == 2 and kind == "gets a hook":
            model.stem.register_forward_hook(doubled)
        if kind == "moves each epoch":
            model.stem.weight.data.mul_(0.9)
        for x, y in loader:
            x, y = (x + torch.randn(()) if kind == "augmented" else x).to(device), y.to(device)
            if is_teacher:
                with torch.no_grad():
                    y = model(x).softmax(1)
                x = x.flatten(1)
            losses.append(step(optimizer, nn.functional.cross_entropy(student(x), y)))
            for weight in model.parameters() if kind == "average" else ():
                weight.data.mul_(0.9)
    assert "trainsweep" not in str(pickle.dumps(copy.deepcopy(model).cpu())).replace(__file__, "")
    return losses, model.state_dict()


@pytest.fixture
def rows(monkeypatch):
    seen, convolve = [], nn.functional.conv2d
    monkeypatch.setattr(
        nn.functional, "conv2d", lambda x, *more: [seen.append(len(x)), convolve(x, *more)][1]
    )
    return seen


@pytest.mark.parametrize("kind", ["backbone", "teacher", "skip"])
def test_later_epochs_compute_next_to_nothing(kind, device, tmp_path, rows):
    script = partial(train, kind, device, epochs=12)
    assert not trained(tmp_path, script, {"cache_frozen": True}).off
    assert sum(rows) < 2 * 30 * 4
    same_as_alone(tmp_path, script, "cache_frozen")


@pytest.mark.parametrize(
    "kind",
    [
        "thaws",
        "one value",
        "through numpy",
        "shared later",
        "starts to train",
        "dropout",
        "batch norm",
    ],
)
def test_a_part_that_is_not_or_no_longer_frozen_is_computed(kind, device, tmp_path):
    same_as_alone(tmp_path, partial(train, kind, device), "cache_frozen")


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("average", "still move"),
        ("moves each epoch", "still move"),
        ("gets a hook", "has changed"),
        ("mixes rows", "other rows"),
        ("augmented", "does not repeat"),
        ("clock", "reads the clock"),
    ],
)
def test_it_goes_off_with_the_reason(kind, reason, tmp_path):
    assert reason in same_as_alone(tmp_path, partial(train, kind), "cache_frozen").off


@pytest.mark.parametrize(
    ("kind", "is_named"),
    [("backbone", True), ("teacher", True), ("average", False), ("augmented", False)],
)
def test_watch_names_only_a_part_that_repeats(kind, is_named, tmp_path):
    waste = trained(tmp_path, partial(train, kind), {}, "watch").waste
    assert ("frozen" in waste) == is_named
    assert kind != "backbone" or "stem to body" in waste["frozen"]["text"]


def test_weights_that_nothing_touches_are_not_summed_again(tmp_path):
    with mock.patch.object(frozen_state, "weight_sums", wraps=frozen_state.weight_sums) as sums:
        trained(tmp_path, partial(train, "backbone", epochs=12), {"cache_frozen": True})
    assert 0 < sums.call_count < 12


@pytest.mark.parametrize("kind", ["backbone", "teacher"])
def test_its_edit_gives_the_same_outputs(kind, device, tmp_path):
    code = trained(tmp_path, partial(train, kind, device), {}, "watch").waste["frozen"]["code"]
    model, x = Network(kind).to(device), torch.randn(70, 3, 24, 24)
    wanted, data = model(x.to(device)), TensorDataset(x, torch.arange(70))
    exec(code, names := {"torch": torch, "model": model, "data": data})
    kept = names["data"].tensors[0 if kind == "backbone" else 2].to(device)
    assert kept.shape == (70, 32 if kind == "backbone" else 2)
    torch.testing.assert_close(model(kept) if kind == "backbone" else kept, wanted)


def test_beside_compile_it_says_that_they_do_not_work_together(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda call: call)
    monkeypatch.setattr(FrozenLook, "chains", lambda _: [])  # as within a compiled model
    settings = {"cache_frozen": True, "compile": True}
    off = trained(tmp_path, partial(train, "backbone", epochs=1), settings).off
    assert "It does not work together with compile." in off
