"""`amp = "fp16"` from outside, for a script that knows nothing of loss scaling."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.hooked import hooked


class Net(nn.Sequential):
    def __init__(self, checkpoints):
        super().__init__(
            nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 2)
        )
        self.checkpoints = checkpoints

    def forward(self, x):
        if self.checkpoints:
            return self[4](checkpoint(self[2], self[0](x), use_reentrant=True))
        return super().forward(x)


def train(folder, device, settings, size=1.0, every=1, checkpoints=False, spike=None, inside=None):
    """`size` multiplies the loss. The rate and the clipping make up for it."""
    torch.manual_seed(0)
    with hooked(folder, settings) if settings else contextlib.nullcontext() as run:
        model = Net(checkpoints).to(device)
        outside = torch.ones((), device=device, requires_grad=True)
        weights, norms = [*model.parameters(), outside], []
        optimizer = torch.optim.SGD(weights, 0.2 / size, momentum=0.5)
        start = nn.utils.parameters_to_vector(weights).detach()
        if inside:
            model[2].register_forward_hook(lambda _, __, x: inside(model, x))
        for step, x in enumerate(torch.randn(6 * every, 16, 8).to(device)):
            loss = (model(x) * outside - 1).square().mean() + 0.01 * weights[0].square().sum()
            if step == spike and not settings:
                continue
            (loss * size * (1e9 if step == spike else 1)).backward()
            if (step + 1) % every == 0:
                gradients = torch.cat([weight.grad.flatten() for weight in weights]) / size
                assert gradients.isfinite().all() == (step != spike)
                if step != spike:
                    norms.append(gradients.norm().item())
                nn.utils.clip_grad_value_(weights, 0.3 * size)
                optimizer.step()
                optimizer.zero_grad()
        moved = nn.utils.parameters_to_vector(weights).detach() - start
        return SimpleNamespace(moved=moved, norms=norms, unapplied=run and run.unapplied())


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"every": 3},
        {"size": 1e-9},  # whose gradients vanish in fp16
        {"size": 1e7},  # and overflow
        {"checkpoints": True, "every": 2},
        {"spike": 3},  # whose update is left out, as a GradScaler does
    ],
    ids=str,
)
def test_gradients_and_updates_are_those_of_the_unchanged_script(tmp_path, device, how):
    plain, found = (train(tmp_path, device, own, **how) for own in ({}, {"amp": "fp16"}))
    assert found.unapplied == {}
    assert found.norms == pytest.approx(plain.norms, rel=0.01)
    assert 0 < (found.moved - plain.moved).norm() < 0.01 * plain.moved.norm()


class Clamped(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        return clamp(gradient)


def clamp(gradient):
    return gradient.clamp(-0.02, 0.02)


@pytest.mark.parametrize(
    ("inside", "reason"),
    [
        (lambda model, x: (model[0].weight.register_hook(clamp), x)[1], "see it scaled"),
        (lambda _, x: (x.register_hook(clamp), x)[1], "see it scaled"),
        (lambda _, x: (x.grad_fn.register_prehook(lambda g: (clamp(g[0]),)), x)[1], "it scaled"),
        (lambda _, x: (x.grad_fn.register_hook(lambda *_: None), x)[1], "see it scaled"),
        (lambda _, x: x.retain_grad() or x, "see it scaled"),
        (lambda _, x: Clamped.apply(x), "see it scaled"),
        (
            lambda _, x: (x * torch.rand_like(x.float()).to(x)).masked_fill(x > 9, -1e9),
            "fails with",
        ),
    ],
)
def test_what_fp16_would_spoil_turns_it_off_with_the_reason(tmp_path, device, inside, reason):
    plain, found = (train(tmp_path, device, own, inside=inside) for own in ({}, {"amp": "fp16"}))
    assert reason in found.unapplied["amp"]
    assert (found.moved - plain.moved).norm() < 0.01 * plain.moved.norm()
