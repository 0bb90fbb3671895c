"""Cutting a series into stretches, each with a level of its own."""

import numpy as np
from numpy.typing import NDArray


def best_cuts(values: NDArray[np.float64], penalty: float, shortest: int) -> list[int]:
    """The places where a new stretch begins.

    They minimise the squared error about each stretch's mean, plus `penalty` for each cut. The
    search is exact (optimal partitioning). It is written out because the libraries for it need a
    compiler on the newest Python.
    """
    count = len(values)
    sums = np.concatenate([[0], np.cumsum(values - values.mean())])
    lengths = np.arange(count, 0, -1)
    # The sum of squares is the same however it is cut, so the costs leave it out.
    costs, starts = np.full(count + 1, np.inf), [0] * (count + 1)
    costs[0] = 0
    for end in range(shortest, count + 1):
        choices = end - shortest + 1
        explained = (sums[end] - sums[:choices]) ** 2 / lengths[count - end :][:choices]
        totals = costs[:choices] - explained
        starts[end] = int(totals.argmin())
        costs[end] = totals[starts[end]] + penalty
    cuts, end = [], count
    while end := starts[end]:
        cuts.append(end)
    return cuts[::-1]
