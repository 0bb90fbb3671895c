"""Noticing when code draws random numbers, and putting the generators back."""

from __future__ import annotations

import contextlib
import pickle
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn


def generator_states() -> dict[str, bytes]:
    return {
        "torch": torch.get_rng_state().numpy().tobytes(),
        "numpy": pickle.dumps(np.random.get_state()),  # noqa: NPY002
        "Python": pickle.dumps(random.getstate()),
    }


def draws_with(own: Iterable[Any]) -> tuple[Any, ...]:
    """A value that changes whenever a global generator on the host does, or one of `State`'s."""
    _, key, *place = np.random.get_state()  # noqa: NPY002
    shared = (
        torch.get_rng_state().numpy().tobytes(),
        np.asarray(key).tobytes(),
        place,
        random.getstate(),
    )
    return *shared, *(generator.read() for generator in own)


def torch_states() -> tuple[Any, ...]:
    """Those of torch's generators on the host and, once CUDA has started, on the GPU."""
    on_gpu = torch.cuda.get_rng_state().tolist() if torch.cuda.is_initialized() else None
    return torch.get_rng_state().tolist(), on_gpu


def drawn_from(before: dict[str, bytes]) -> list[str]:
    """The generators that have moved since `before`."""
    now = generator_states()
    return [name for name in before if now[name] != before[name]]


def default_generator(device: torch.device) -> torch.Generator:
    """The device's default generator, in a form that may be set or seeded between steps.

    Setting a GPU's own makes cuDNN's next RNN with dropout draw a seed, which waits for the GPU and
    breaks a capture. A second generator on the same state changes it without that.
    """
    if device.type != "cuda":
        return torch.default_generator
    torch.cuda.init()
    index = torch.cuda.current_device() if device.index is None else device.index
    return torch.cuda.default_generators[index].graphsafe_get_state()


def seed_rnn_dropout(model: nn.Module, device: torch.device) -> None:
    """Let cuDNN draw its seed now, if other code has set the GPU's generator."""
    if any(isinstance(m, nn.RNNBase) and m.training and m.dropout for m in model.modules()):
        rnn = nn.RNN(1, 1, device="meta").to_empty(device=device)
        rnn.dropout = 0.5  # with one layer it drops nothing, so it uses up no random numbers
        with torch.no_grad():
            rnn(torch.zeros(1, 1, 1, device=device))


@contextlib.contextmanager
def generators_kept(device: torch.device) -> Iterator[None]:
    """Restore the random number generators after the block, whatever it drew."""
    numpy_state, python_state = np.random.get_state(), random.getstate()  # noqa: NPY002
    states = [(g, g.get_state()) for g in (torch.default_generator, default_generator(device))]
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)
        np.random.set_state(numpy_state)  # noqa: NPY002
        random.setstate(python_state)
