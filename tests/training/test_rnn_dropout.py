"""cuDNN's RNNs keep a dropout state, and wait for a new seed once the GPU's generator is set."""

import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

from tests.support.workloads import assert_same, images, train
from trainsweep.runtime import stand_in
from trainsweep.runtime.capture import CudaCapture
from trainsweep.runtime.step_trace import StepTrace

pytestmark = pytest.mark.cuda

GPU = torch.device("cuda", 0)


class Recurrent(nn.Module):
    def __init__(self, kind=nn.LSTM):
        super().__init__()
        self.rnn = kind(16, 16, num_layers=2, dropout=0.5, batch_first=True)

    def forward(self, maps):
        return 10 * self.rnn(maps.flatten(2))[0]


def waits_forbidden():
    return CudaCapture(GPU).waits_forbidden()


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_replays_drop_what_eager_steps_do(kind):
    make = partial(images, middle=partial(Recurrent, kind))
    graphed, losses = train(make(), "cuda", cuda_graph=True)
    assert graphed._loop.graph.captured
    assert_same(losses, train(make(), "cuda")[1], 1e-4)


@pytest.mark.parametrize("steps", [2, 3])
def test_a_program_may_seed_before_any_step_up_to_the_capture(steps):
    trainer, _ = train(images(16 * steps, Recurrent), "cuda", epochs=1, cuda_graph=True)
    torch.manual_seed(5)
    for batch in trainer.batches():
        trainer.step(batch)
    assert trainer._loop.graph.captured


def test_a_graph_keeps_the_dropout_state_that_a_later_seed_replaces():
    trainer, _ = train(images(middle=Recurrent), "cuda", epochs=1, cuda_graph=True)
    batch = torch.ones(2, 3, 6, 6, device=GPU)
    with StepTrace() as trace:
        trainer.model(batch)
    (state,) = (weakref.ref(storage) for storage in trace.dropout_states)
    del trace
    torch.manual_seed(5)
    trainer.model(batch)
    assert state() is not None


def test_neither_a_samplers_epoch_nor_validation_makes_the_next_step_wait():
    data = images().dataset
    fields = {"sampler": RandomSampler(data), "validation": data, "score": lambda *_: 1.0}
    trainer, _ = train(images(middle=Recurrent, **fields), "cuda", epochs=1)
    trainer._loop.validate()
    batch = next(iter(trainer.batches()))
    with waits_forbidden():
        assert trainer.step(batch).is_cuda


def test_a_scripts_transform_on_the_gpu_leaves_its_dropout_alone(monkeypatch):
    loader = DataLoader(TensorDataset(torch.ones(12, 4, 4, 4)), 4)
    noise = []

    def transform(batch):
        noise.append(torch.rand((), device=GPU))
        return batch

    monkeypatch.setattr(stand_in, "derived", lambda loader, _: (loader.dataset, transform))
    feed, model = (
        stand_in.StandIn(loader, ["transform_on"], stand_in.Room(GPU, 0)),
        Recurrent().to(GPU),
    )
    model(torch.ones(4, 4, 4, 4, device=GPU))
    before = torch.cuda.get_rng_state()
    for batch in feed.start(loader, iter):
        (maps,) = feed.finish(batch)
        with waits_forbidden():
            model(maps)
    assert torch.equal(torch.cuda.get_rng_state(), before)
    assert len(torch.stack(noise).unique()) == 3
