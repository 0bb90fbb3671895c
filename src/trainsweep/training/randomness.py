"""Noticing when code draws from the host's random number generators."""

import contextlib
import pickle
import random
from collections.abc import Iterator

import numpy as np
import torch


def generator_states() -> dict[str, bytes]:
    return {
        "torch": torch.get_rng_state().numpy().tobytes(),
        "numpy": pickle.dumps(np.random.get_state()),  # noqa: NPY002
        "Python": pickle.dumps(random.getstate()),
    }


def drawn_from(before: dict[str, bytes]) -> list[str]:
    """The generators that have moved since `before`."""
    now = generator_states()
    return [name for name in before if now[name] != before[name]]


@contextlib.contextmanager
def generators_kept(device: torch.device) -> Iterator[None]:
    """Restore the random number generators after the block, whatever it drew."""
    numpy_state, python_state = np.random.get_state(), random.getstate()  # noqa: NPY002
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        np.random.set_state(numpy_state)  # noqa: NPY002
        random.setstate(python_state)
