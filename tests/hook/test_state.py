"""A change to a data set is noticed, wherever it keeps what was changed."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from trainsweep.hook.state import state_of


@pytest.mark.parametrize(
    "change",
    [
        "own.epoch = 1",
        "own.labels[371] = 2",
        "own.array[371] = 2",
        "own.tensor[371] = 2",
        "own.inner.steps[0].size = 64",
        "own.names['a'] = 'c'",
    ],
)
def test_one_changed_value_shows(change):
    own = SimpleNamespace(
        epoch=0,
        noise=float("nan"),
        labels=[0] * 400,
        array=np.zeros(400),
        tensor=torch.zeros(400),
        inner=SimpleNamespace(steps=[SimpleNamespace(size=32)]),
        names={"a": "b"},
    )
    before = state_of(own)
    assert state_of(own) == before
    exec(change)
    assert state_of(own) != before
