"""`cuda_graph` from outside: an untidy script trains as it does alone, replayed or not."""

import contextlib
import random
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tests.support.hooked import hooked

pytestmark = pytest.mark.cuda
STEPS = 14
config = SimpleNamespace(gain=1.0)


class Net(nn.Module):
    def __init__(self, inside):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Dropout(0.3))
        self.head, self.side, self.alpha = nn.Linear(36, 2), nn.Linear(36, 1), 1.0
        self.inside, self.log, self.host = inside, [], torch.tensor(1.0)

    def forward(self, x, *, shift=0.0):
        features = self.inside(self, self.body(x).flatten(1)) * self.alpha * config.gain * self.host
        return {"scores": self.head(features) + shift, "side": self.side(features), "none": None}


def usual(model, x, step):
    return model(x)["scores"].square().mean()


def train(folder, settings, loss=usual, inside=lambda _, x: x, between=None, every=1):
    torch.manual_seed(0)
    random.seed(0)
    config.gain = 1.0
    with hooked(folder, settings) if settings else contextlib.nullcontext() as run:
        model, losses, kept = Net(inside).cuda(), [], []
        optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.5, weight_decay=0.1)
        for step in range(STEPS):
            x = torch.randn(3 if step % 5 == 4 else 8, 3, 5, 5).cuda()
            (found := loss(model.train(), x, step)).backward()
            losses.append(found.item())
            if (step + 1) % every == 0:
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad(set_to_none=every == 1)
            with torch.no_grad():
                kept.append(model.eval()(x)["scores"])
            if between and step == 6:
                between(model)
        graph = next((each for each in run.chosen if each.setting == "cuda_graph"), 0) if run else 0
        return SimpleNamespace(
            values=[losses, kept, model.state_dict(), torch.rand(2, device="cuda"), len(model.log)],
            replays=graph and sum(call.replays for call in graph._calls),
            unapplied=run and run.unapplied(),
        )


def graphed(folder, beside=None, **how):
    plain = train(folder, beside, **how)
    found = train(folder, {"cuda_graph": True, **(beside or {})}, **how)
    torch.testing.assert_close(found.values, plain.values, rtol=1e-4, atol=1e-5)
    return found


@pytest.mark.parametrize("every", [1, 3])
@pytest.mark.parametrize("beside", [None, {"amp": "fp16", "channels_last": True}, {"amp": "bf16"}])
def test_all_but_the_first_and_the_odd_batches_are_replayed(tmp_path, every, beside):
    found = graphed(tmp_path, beside, every=every)
    assert found.unapplied == {}
    assert STEPS - 5 <= found.replays <= STEPS - 3


def two_views(model, x, step):
    return (model(x)["scores"] - model(x.flip(3))["scores"]).square().mean()


def kept_results(model, x, step, earlier=[]):  # noqa: B006
    scores = model(x)["scores"]
    earlier[step:] = [scores.detach()]
    return scores.square().mean() + earlier[max(step - 1, 0)].mean()


def late_side_loss(model, x, step):
    found = model(x)
    return found["scores"].square().mean() + (found["side"].mean() if step > 5 else 0)


def gradient_penalty(model, x, step):
    scores = model(x.requires_grad_())["scores"]
    if step % 3 != 2:
        return scores.square().mean()
    return torch.autograd.grad(scores.sum(), x, create_graph=True)[0].square().mean()


def two_backward_passes(model, x, step):
    scores = model(x)["scores"]
    scores.mean().backward(retain_graph=True)
    return scores.square().mean()


def own_autocast(model, x, step):
    with torch.autocast("cuda", torch.bfloat16, enabled=step < 7):
        return model(x)["scores"].float().square().mean()


def changing_keyword(model, x, step):
    return model(x, shift=float(step > 6))["scores"].square().mean()


@pytest.mark.parametrize(
    "loss",
    [
        two_views,
        kept_results,
        late_side_loss,
        gradient_penalty,
        two_backward_passes,
        own_autocast,
        changing_keyword,
    ],
)
def test_any_use_of_the_results_gives_the_same_updates(tmp_path, loss):
    assert graphed(tmp_path, loss=loss).replays >= 2


CHANGES = {
    "attribute": lambda model: setattr(model, "alpha", 0.5),
    "global": lambda model: setattr(config, "gain", 0.5),
    "dropout": lambda model: setattr(model.body[3], "p", 0.0),
    "frozen": lambda model: model.body.requires_grad_(False),
    "host tensor": lambda model: model.host.fill_(0.5),
    "hook": lambda model: model.body.register_forward_hook(lambda _, __, y: y / 2),
    "new memory": lambda model: setattr(model.head.weight, "data", model.head.weight.data / 2),
    "new layer": lambda model: setattr(model, "head", nn.Linear(36, 2).cuda()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_after_a_change_to_the_model_it_is_captured_anew(tmp_path, change):
    found = graphed(tmp_path, between=CHANGES[change])
    assert (found.unapplied, found.replays) == ({}, STEPS - 4)


@pytest.mark.parametrize(
    ("inside", "reason"),
    [
        (lambda _, x: x * random.random(), "Python's generator"),
        (lambda _, x: x * torch.rand(()), "torch's generator"),
        (lambda model, x: model.log.append(1) or x, "changes an attribute"),
        (lambda _, x: print(end="") or x, "prints"),
        (lambda _, x: x if x.sum() > 0 else -x, "waits for the GPU"),
        (lambda model, x: x * model.host.mul_(0.9).clone(), "tensor on the host"),
    ],
)
def test_a_call_that_a_replay_would_change_is_left_alone_with_the_reason(tmp_path, inside, reason):
    found = graphed(tmp_path, inside=inside)
    assert (found.replays, reason in found.unapplied["cuda_graph"]) == (0, True), found.unapplied


@pytest.mark.parametrize("reads_the_trainer", [False, True])
def test_a_lightning_module_is_replayed_unless_its_call_reads_the_trainer(
    tmp_path, reads_the_trainer
):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def forward(self, x):
            return self.net(x) * (self.global_step if reads_the_trainer else 1)

        def training_step(self, x):
            self.log("loss", loss := self(x).square().mean())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    with hooked(tmp_path, {"cuda_graph": True}) as run:
        task = Task()
        task.net = nn.Linear(2, 2)
        trainer = lightning.Trainer(devices=1, max_epochs=1, barebones=True)
        trainer.fit(task, torch.utils.data.DataLoader(torch.ones(24, 2), 4))
        assert ("uses lightning" in str(run.refusals)) == reads_the_trainer
        assert run.in_use()["cuda_graph"] != reads_the_trainer
