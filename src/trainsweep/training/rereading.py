"""Whether a data set is much quicker to read a second time, as one that caches is."""

import contextlib
import itertools
import statistics
import time
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from trainsweep.training.feeds import Source
from trainsweep.training.randomness import generators_kept
from trainsweep.training.workload import is_stream

_SAMPLES = 7
_MOST_SECONDS = 0.25
_LEAST_SAVING_SECONDS = 1e-4  # touching memory for the first time costs about half that
_TIMEOUT_SECONDS = 20


def rereading_saves(source: Source, seed: int) -> float:
    """The seconds saved on a sample's second read. 0 if that is little, or cannot be found out.

    A forked worker does it, so that the files and caches that reading opens stay out of this
    process, where the case's own workers would inherit them.
    """
    settings = source.settings
    if settings.data_on == "device" or settings.reuse_batch or source.epoch_samples is None:
        return 0.0
    probe: Any = _Probe(source.dataset, seed)
    with (
        contextlib.suppress(Exception),  # the trial itself will meet the error, and explain it
        warnings.catch_warnings(action="ignore"),
        generators_kept(source.device),
    ):
        options = {"multiprocessing_context": "fork", "timeout": _TIMEOUT_SECONDS}
        ((first, second),) = DataLoader(probe, None, num_workers=1, **options)  # type: ignore[arg-type]
        if first - second > max(_LEAST_SAVING_SECONDS, first / 3):
            return float(first - second)
    return 0.0


@dataclass(frozen=True)
class _Probe:
    dataset: Any
    seed: int

    def __len__(self) -> int:
        return 1

    def __getitem__(self, _: int) -> tuple[float, float]:
        first = self._times(_SAMPLES + 1, _MOST_SECONDS)
        second = self._times(len(first), float("inf"))
        # The very first read also opens files and loads libraries.
        return statistics.median(first[1:]), statistics.median(second[1:])

    def _times(self, count: int, most_seconds: float) -> list[float]:
        if is_stream(self.dataset):
            samples = iter(self.dataset)
        else:
            indices = np.random.default_rng(self.seed).integers(
                len(self.dataset), size=_SAMPLES + 1
            )
            samples = (self.dataset[index] for index in indices.tolist())
        moments = [time.perf_counter()]
        for _ in itertools.islice(samples, count):
            moments.append(time.perf_counter())
            if len(moments) > 2 and moments[-1] - moments[1] > most_seconds:
                break
        return [after - before for before, after in itertools.pairwise(moments)]
