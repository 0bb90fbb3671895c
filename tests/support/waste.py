"""Small trainings under the hook, for the settings that take out wasted work."""

import contextlib
import random
from types import SimpleNamespace

import numpy as np
import torch

from tests.support.hooked import hooked
from trainsweep.optimizations.records import waste_in


def trained(folder, script, settings=None, purpose="train", **options):
    """What `script()` returns, alone or under the hook, and what the hook says of it."""
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    alone = contextlib.nullcontext()
    with alone if settings is None else hooked(folder, settings, purpose, **options) as run:
        value = script()
        if run is None:
            return SimpleNamespace(value=value)
        run.may_read_samples = purpose == "describe"
        evidence = run.evidence()
        waste = {own["kind"]: own for own in waste_in(evidence)}
        off = " ".join(run.unapplied().values())
        return SimpleNamespace(value=value, run=run, evidence=evidence, waste=waste, off=off)


def same_as_alone(folder, script, setting, tolerance=1e-5):
    """Require the rule of the real run."""
    found = trained(folder, script, {setting: True})
    wanted = trained(folder, script).value
    torch.testing.assert_close(found.value, wanted, rtol=tolerance, atol=tolerance)
    return found


def step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()
