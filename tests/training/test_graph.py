"""A CUDA graph trains as eager steps do, or is refused with the cause."""

import random
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tests.support.workloads import assert_same, built_in, classify, images, train, weights
from trainsweep.errors import Unsupported

pytestmark = pytest.mark.cuda

ADAM = partial(torch.optim.Adam, lr=1e-2)
GRAPH = {"cuda_graph": True, "fused_optimizer": True}


@pytest.fixture
def device():
    return "cuda"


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
        {"fused_optimizer": False},
        {"num_workers": 2, "pin_memory": True, "sleep_on_sync": True},
    ],
    ids=str,
)
def test_replays_train_as_eager_steps_do(device, settings):
    def make():
        workload = images(middle=norm_and_dropout, optimizer=ADAM, clip_grad_norm=1.0)
        # Before a norm, its gradient is rounding alone, which Adam scales up to whole steps.
        workload.model[0].bias = None
        return workload

    eager, eager_losses = train(
        make(), device, epochs=3, **GRAPH | settings | {"cuda_graph": False}
    )
    graphed, losses = train(make(), device, epochs=3, **GRAPH | settings)
    # Unfused, a capturable Adam does its arithmetic on the GPU, and rounds differently.
    tolerance = 0.05 if settings == {"fused_optimizer": False} else 1e-5
    assert graphed._loop.graph.captured
    assert_same(losses, eager_losses, tolerance)
    if tolerance < 0.05:
        assert_same(graphed.model.state_dict(), eager.model.state_dict())
    assert graphed._loop.learner.skipped == eager._loop.learner.skipped


def test_replays_run_no_python(device, capsys):
    def loss(model, batch):
        print(len(batch[1]))
        return classify(model, batch)

    trainer, _ = train(images(loss=loss), device, epochs=1, **GRAPH)
    capsys.readouterr()
    for batch in trainer.batches():
        trainer.step(batch)
    assert capsys.readouterr().out == "4\n"  # the short last batch


def test_a_transform_that_works_in_place_is_applied_once(device):
    def make():
        raw = images().raw_dataset.tensors
        floats = torch.utils.data.TensorDataset(raw[0].float(), raw[1])
        return images(raw_dataset=floats, batch_transform=lambda b: (b[0].div_(255), b[1]))

    assert_same(weights(make(), device, transform_on="device", **GRAPH), weights(images(), device))


def with_extra(extra):
    """The usual loss, times what `extra` makes of the model and the batch."""
    return lambda model, batch: classify(model, batch) * extra(model, batch)


def counting(model, batch):
    model.calls = getattr(model, "calls", 0) + 1
    return 1.0


def replacing_a_buffer(model, batch):
    model.register_buffer("mean", batch[0].mean())
    return 1.0


def other_in_a_capture(model, batch):
    return 5.0 if torch.cuda.is_current_stream_capturing() else 1.0


def named(samples):
    return [*torch.utils.data.default_collate(samples), [str(label) for _, label in samples]]


def cropped(samples):
    images, labels = torch.utils.data.default_collate(samples)
    return images, labels, torch.zeros(int(labels.sum()))


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"loss": with_extra(lambda m, b: b[0].mean().item())}, r"cannot capture.*\.item\(\)"),
        ({"loss": with_extra(lambda m, b: random.random())}, "random numbers.*Python"),
        ({"loss": with_extra(counting)}, "freeze model.calls"),
        ({"loss": with_extra(replacing_a_buffer)}, "freeze a buffer"),
        ({"loss": with_extra(other_in_a_capture)}, "replays differ from eager"),
        ({"loss": with_extra(lambda m, b: int(b[2][0])), "collate": named}, "reads strings"),
        ({"collate": cropped}, "changes its shape"),
        ({"scheduler": partial(torch.optim.lr_scheduler.StepLR, step_size=2)}, "scheduler's"),
        (
            {"collate": lambda s: [*named(s)[:2], SimpleNamespace(x=torch.ones(2))]},
            "SimpleNamespace",
        ),
    ],
    ids=range(9),
)
def test_what_a_graph_would_freeze_is_refused_with_the_cause(device, fields, reason):
    with pytest.raises(Unsupported, match=reason):
        train(images(**fields), device, **GRAPH)


def test_strings_that_the_step_does_not_read_are_fine(device):
    assert_same(weights(images(collate=named), device, **GRAPH), weights(images(), device))


def test_a_scheduler_works_through_a_tensor_rate(device):
    def make():
        return images(
            optimizer=partial(torch.optim.Adam, lr=torch.tensor(1e-2, device=device)),
            scheduler=partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.7),
        )

    assert_same(weights(make(), device, **GRAPH), weights(make(), device, fused_optimizer=True))


def test_each_replay_draws_its_own_crops(device):
    seen = torch.zeros(16, 3, 32, 32, device=device)

    def loss(model, batch):
        seen.copy_(batch[0])
        return model(batch[0]).mean()

    same = torch.randint(256, (1, 3, 32, 32), dtype=torch.uint8).expand(128, -1, -1, -1)
    data = torch.utils.data.TensorDataset(same, torch.zeros(128))
    augment = built_in("resnet18").augment
    workload = images(
        model=nn.Conv2d(3, 1, 1), dataset=data, raw_dataset=data, batch_transform=augment, loss=loss
    )
    trainer, _ = train(workload, device, epochs=1, transform_on="device", **GRAPH)
    crops = []
    for batch in trainer.batches():
        trainer.step(batch)
        crops.append(seen.clone())
    assert len(torch.cat(crops).unique(dim=0)) > 64
