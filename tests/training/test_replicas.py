"""Losses written for one GPU and a whole batch, under DataParallel."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, nll_loss
from torch.utils.checkpoint import checkpoint

from tests.support.workloads import assert_same, classify, images, train, weights
from trainsweep.errors import Unsupported

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore:DataParallel ran")]


def penalised(choose):
    def loss(model, batch):
        chosen = choose(model, workload.model)
        return classify(model, batch) + 0.1 * sum(weight.square().sum() for weight in chosen)

    workload = images(loss=loss)
    return workload


def scored(score):
    """`score` is given the logits, the labels, and class weights on the first GPU."""
    classes = torch.tensor([0.1, 1, 3, 9], device="cuda:0")
    return images(loss=lambda model, batch: score(model(batch[0]), batch[1], classes))


def original_model():
    workload = images()
    return replace(workload, loss=lambda _, batch: classify(workload.model, batch))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRU(4, 4, batch_first=True)

    def forward(self, values):
        return self.cell(values.flatten(1, 2))[0]


def lazy():
    workload = images()
    workload.model[3] = nn.LazyLinear(4)
    return workload


WORKLOADS = {
    "parameters": lambda: penalised(lambda model, _: model.parameters()),
    "named": lambda: penalised(lambda m, _: [p for n, p in m.named_parameters() if "weight" in n]),
    "submodule": lambda: penalised(lambda model, _: model[3].parameters()),
    "original weights": lambda: penalised(lambda _, original: original.parameters()),
    "original model": original_model,
    "class weights": lambda: scored(cross_entropy),
    "smoothed": lambda: scored(lambda x, y, w: nn.CrossEntropyLoss(w, label_smoothing=0.1)(x, y)),
    "nll": lambda: scored(lambda x, y, w: nll_loss(x.log_softmax(1), y, w, ignore_index=1)),
    "ignored targets": lambda: scored(lambda x, y, _: cross_entropy(x, y.where(y > 0, -100))),
    "indexed": lambda: scored(
        lambda x, y, w: (cross_entropy(x, y, reduction="none") * w[y]).mean()
    ),
    "checkpoint": lambda: scored(
        lambda x, y, _: checkpoint(cross_entropy, x, y, use_reentrant=False)
    ),
    "recurrent": lambda: images(middle=Recurrent),
    "lazy": lazy,
}


@pytest.mark.parametrize("name", WORKLOADS)
def test_replicas_train_as_the_baseline_does(name):
    build = WORKLOADS[name]
    assert_same(weights(build(), "cuda", parallel="dp"), weights(build(), "cuda"), 1e-4)


def test_a_plain_loss_runs_without_the_mode_after_the_first_step():
    modes = []

    def loss(model, batch):
        modes.append(torch.overrides.has_torch_function(batch))
        return classify(model, batch)

    train(images(32, loss=loss), "cuda", epochs=1, parallel="dp")
    assert (modes[0], modes[-1]) == (True, False)


@pytest.mark.parametrize("place", ["cpu", "cuda:0"])
def test_a_shared_tensor_that_the_loss_changes_is_refused(place):
    count = torch.zeros((), device=place)
    workload = images(loss=lambda model, batch: classify(model, batch) * count.add_(1))
    with pytest.raises(Unsupported, match="Make it a buffer"):
        train(workload, "cuda", parallel="dp")


@pytest.mark.parametrize("is_buffer", [False, True])
def test_a_count_that_replicas_would_lose_is_refused(is_buffer):
    def loss(model, batch):
        model.count = model.count + 1
        return classify(model, batch) * model.count

    workload = images(loss=loss)
    if is_buffer:
        workload.model.register_buffer("count", torch.zeros(()))
    else:
        workload.model.count = 0
    with pytest.raises(Unsupported, match=r"lose each step's change to model\.count"):
        train(workload, "cuda", parallel="dp")


def test_an_attribute_that_the_loss_only_caches_is_fine():
    def loss(model, batch):
        model.rows = len(batch[0])
        return classify(model, batch)

    def trained(loss):
        workload = images(loss=loss, middle=lambda: nn.BatchNorm2d(4))
        workload.model.rows = 0
        return weights(workload, "cuda", parallel="dp")

    assert_same(trained(loss), trained(classify))


def test_a_tensor_that_is_first_used_late_is_refused():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    late = torch.ones(1, device="cuda:0")
    workload = images(loss=lambda m, b: classify(m, b) * (late if len(b[0]) < 8 else 1))
    with pytest.raises(Unsupported, match="Make it a buffer"):
        train(workload, "cuda", parallel="dp", devices=2)


def test_one_replicas_error_does_not_leave_the_others_waiting():
    def loss(model, batch):
        if len(batch[0]) == 3:
            raise ValueError("the last replica")
        return classify(model, batch)

    devices = 2 if torch.cuda.device_count() > 1 else "all"
    with pytest.raises(ValueError, match="the last replica"):
        train(images(loss=loss), "cuda", parallel="dp", devices=devices, batch_size=5)
