"""Whether a data set is much quicker to read a second time, as one that caches is."""

import contextlib
import itertools
import math
import multiprocessing
import statistics
import time
from multiprocessing.connection import Connection

import numpy as np
import torch

from trainsweep.training.feeds import Source
from trainsweep.training.order import Pass
from trainsweep.training.reading import fetch
from trainsweep.training.workload import is_stream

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
        first = _times(source, seed, _SAMPLES, _MOST_SECONDS)
        second = _times(source, seed, len(first), math.inf)
        # The very first read also opens files and loads libraries.
        sender.send((statistics.median(first[1:]), statistics.median(second[1:])))


def _times(source: Source, seed: int, count: int, most_seconds: float) -> list[float]:
    """The seconds that each of a few samples takes to read."""
    if is_stream(dataset := source.dataset):
        samples = iter(dataset)
    else:
        keys = source.order(len(dataset)).indices(Pass(0))
        chosen = keys[np.random.default_rng(seed).permutation(len(keys))[:count]]
        samples = (fetch(dataset, [key]) for key in chosen.tolist())
    moments = [time.perf_counter()]
    for _ in itertools.islice(samples, count):
        moments.append(time.perf_counter())
        if len(moments) > 2 and moments[-1] - moments[1] > most_seconds:
            break
    return [after - before for before, after in itertools.pairwise(moments)]
