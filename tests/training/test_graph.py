"""Each test runs on an emulation of CUDA graphs, and on real ones where there is a GPU."""

from functools import partial

import pytest
import torch
from torch import nn

from tests.support.replay import EmulatedCapture
from tests.support.workloads import assert_same, classify, images, train, weights
from trainsweep.training import capture, loop

ADAM = partial(torch.optim.Adam, lr=1e-2)
GRAPH = {"cuda_graph": True, "fused_optimizer": True}


@pytest.fixture(autouse=True)
def _emulate(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(capture, "CudaCapture", EmulatedCapture)
        monkeypatch.setattr(loop, "obstacle", lambda settings, hardware: None)


def norm_and_dropout():
    return nn.Sequential(nn.BatchNorm2d(4), nn.Dropout(0.2))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"accumulation_steps": 2},
        {"accumulation_steps": 3, "batch_size": 7},
        {"amp": "bf16", "channels_last": True},
        {"amp": "fp16"},
        {"amp": "fp16", "accumulation_steps": 2},
        {"amp": "fp16", "fused_optimizer": False},
        {"data_on": "device", "transform_on": "device"},
        pytest.param({"fused_optimizer": False}, marks=pytest.mark.cuda),
        pytest.param(
            {"num_workers": 2, "pin_memory": True, "sleep_on_sync": True}, marks=pytest.mark.cuda
        ),
    ],
    ids=str,
)
def test_replays_train_as_eager_steps_do(device, settings):
    if device == "cpu" and settings.get("pin_memory", settings == {"fused_optimizer": False}):
        pytest.skip("only a real graph can do this")
    make = partial(images, middle=norm_and_dropout, optimizer=ADAM, clip_grad_norm=1.0)
    eager, eager_losses = train(
        make(), device, epochs=3, **GRAPH | settings | {"cuda_graph": False}
    )
    graphed, losses = train(make(), device, epochs=3, **GRAPH | settings)
    # Unfused, a capturable Adam does its arithmetic on the card, and rounds differently.
    tolerance = 0.05 if settings == {"fused_optimizer": False} else 1e-5
    assert graphed._loop.graph.captured
    assert_same(losses, eager_losses, tolerance)
    if tolerance < 0.05:
        assert_same(graphed.model.state_dict(), eager.model.state_dict())
    assert graphed._loop.learner.skipped == eager._loop.learner.skipped


def test_replays_run_no_python(device):
    calls = []

    def loss(model, batch):
        calls.append(len(batch[1]))
        return classify(model, batch)

    trainer, _ = train(images(loss=loss), device, epochs=1, **GRAPH)
    calls.clear()
    for batch in trainer.batches():
        trainer.step(batch)
    assert calls == [4]  # the short last batch


def test_a_transform_that_works_in_place_is_applied_once(device):
    def make():
        raw = images().raw_dataset.tensors
        floats = torch.utils.data.TensorDataset(raw[0].float(), raw[1])
        return images(raw_dataset=floats, batch_transform=lambda b: (b[0].div_(255), b[1]))

    assert_same(weights(make(), device, transform_on="device", **GRAPH), weights(images(), device))
