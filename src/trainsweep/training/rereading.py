"""Whether a data set is much quicker to read a second time, as one that caches is."""

import contextlib
import itertools
import math
import multiprocessing
import statistics
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch

from trainsweep.runtime.datasets import fetch, is_stream
from trainsweep.training.feeds import Source
from trainsweep.training.order import Pass

_SAMPLES = 8
_MOST_SECONDS = 0.25
_LEAST_SAVING_SECONDS = 1e-4  # touching memory for the first time costs about half that
_TIMEOUT_SECONDS = 20


def rereading_saves(source: Source, seed: int) -> float:
    """The seconds saved on a sample's second read. 0 if that is little, or cannot be found out.

    A forked process reads, so that the files and caches that reading opens stay out of this one,
    where the case's own workers would inherit them.
    """
    settings = source.settings
    if settings.data_on == "device" or settings.reuse_batch or source.epoch_samples is None:
        return 0.0
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    reader = context.Process(target=_read_twice, args=(source, seed, sender))
    reader.start()
    sender.close()
    try:
        first, second = receiver.recv() if receiver.poll(_TIMEOUT_SECONDS) else (0, 0)
    except EOFError:  # the trial itself will meet the error, and explain it
        first = second = 0
    finally:
        reader.kill()
        reader.join()
        receiver.close()
    return float(first - second) if first - second > max(_LEAST_SAVING_SECONDS, first / 3) else 0.0


def _read_twice(source: Source, seed: int, sender: Connection) -> None:
    with contextlib.suppress(Exception):
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        first = _times(_samples(source, seed), _SAMPLES, _MOST_SECONDS)
        if is_stream(source.dataset):
            second = _times(_samples(source, seed), len(first), math.inf)
        else:  # new and known samples in turn, since any read gets quicker as a process warms up
            new, known = _samples(source, seed, skip=len(first)), _samples(source, seed)
            turns = (next(side) for _ in first for side in (new, known))
            both = _times(turns, 2 * len(first), math.inf)
            first, second = both[::2], both[1::2]
        # The very first read also opens files and loads libraries.
        sender.send((statistics.median(first[1:]), statistics.median(second[1:])))


def _samples(source: Source, seed: int, skip: int = 0) -> Iterator[Any]:
    """Reads samples one by one. The seed decides which."""
    if is_stream(dataset := source.dataset):
        samples: Iterator[Any] = iter(dataset)
        return samples
    keys = source.order(len(dataset)).indices(Pass(0))
    chosen = keys[np.random.default_rng(seed).permutation(len(keys))[skip : skip + _SAMPLES]]
    return (fetch(dataset, [key]) for key in chosen.tolist())


def _times(samples: Iterator[Any], count: int, most_seconds: float) -> list[float]:
    """The seconds that each of a few samples takes to read."""
    moments = [time.perf_counter()]
    for _ in itertools.islice(samples, count):
        moments.append(time.perf_counter())
        if len(moments) > 2 and moments[-1] - moments[1] > most_seconds:
            break
    return [after - before for before, after in itertools.pairwise(moments)]
