"""Masked losses and sparse gradients."""

import sys
from functools import partial

import pytest
import torch

from tests.support.commands import spawn
from tests.support.masked import masked, plain_weights
from tests.support.workloads import assert_same, images, train, weights
from trainsweep import suite
from trainsweep.errors import InputError, Unsupported

SPLIT = {"batch_size": 2, "accumulation_steps": 4}


@pytest.mark.parametrize("settings", [{}, {"data_on": "device"}], ids=str)
def test_accumulation_gives_the_plain_loops_weights(device, settings):
    assert_same(weights(masked(), device, **SPLIT, **settings), plain_weights(masked()))


@pytest.mark.cuda
@pytest.mark.parametrize(
    "settings",
    [
        SPLIT | {"cuda_graph": True},
        SPLIT | {"cuda_graph": True, "data_on": "device", "fused_optimizer": True},
        pytest.param({"batch_size": 8, "parallel": "dp"}, marks=pytest.mark.two_gpus),
        pytest.param(
            {"batch_size": 4, "accumulation_steps": 2, "parallel": "dp"},
            marks=pytest.mark.two_gpus,
        ),
    ],
    ids=str,
)
def test_graphs_and_replicas_give_the_plain_loops_weights(settings):
    assert_same(weights(masked(), "cuda", **settings), plain_weights(masked()))


def test_fp16_and_clipping_see_the_mean(device):
    def make():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Embedding(8, 8), torch.nn.Linear(8, 8))
        return masked(model=model, clip_grad_norm=0.5, optimizer=partial(torch.optim.SGD, lr=0.1))

    half = weights(make(), device, amp="fp16", **SPLIT)
    assert_same(half, weights(make(), device, batch_size=8), 0.03)


def test_a_closure_gets_the_weighted_mean():
    make = partial(masked, optimizer=partial(torch.optim.LBFGS, max_iter=2, lr=0.1))
    assert_same(weights(make(), epochs=1, **SPLIT), weights(make(), epochs=1, batch_size=8), 1e-3)


def test_a_weight_for_each_sample_is_an_error():
    with pytest.raises(InputError, match="one number for the batch"):
        train(masked(loss_weight=lambda batch: (batch[1] >= 0).sum(1)), **SPLIT)


def test_sparse_gradients_accumulate_and_are_not_fused():
    assert_same(weights(masked(sparse=True), **SPLIT), plain_weights(masked()))
    with pytest.raises(Unsupported, match=r"sparse gradients.*fused_optimizer.*sparse=False"):
        train(masked(sparse=True), fused_optimizer=True)


@pytest.mark.slow
def test_ranks_train_as_one_process_does():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    options = "--local-addr=127.0.0.1", "--nproc-per-node=2", "-m", "tests.support.sampled_ranks"
    done = spawn(*options, cwd=suite.ROOT, command=torchrun)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("options", "said"),
    [({"ignore_index": 1}, "not ignored"), ({"weight": torch.arange(1.0, 11)}, "class weights")],
)
def test_an_uneven_mean_over_a_split_batch_draws_a_warning(options, said):
    def loss(model, batch):
        logits = model(batch[0])
        own = {k: v[: logits.shape[1]] if k == "weight" else v for k, v in options.items()}
        return torch.nn.functional.cross_entropy(logits, batch[1], **own)

    with pytest.warns(UserWarning, match=f"{said}.*give the workload loss_weight"):
        train(images(loss=loss), accumulation_steps=2)
    assert train(images(loss=loss))[0]._loop.notes() == []
