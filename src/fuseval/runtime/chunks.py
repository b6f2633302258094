"""Cuts merged batches into the rows of one call each."""

import itertools

import numpy as np

from .workload import Batch


def chunks[B: Batch](batch: B, cost: int, workers: int) -> list[B]:
    """Runs of rows of about equal cost, up to about `cost`; as many for each worker, if there are enough rows."""
    ends = np.cumsum(batch.costs)
    count = workers * -(-int(ends[-1]) // (workers * cost))
    middles = ends - batch.costs / 2
    cuts = np.unique(middles.searchsorted(np.arange(count + 1) * (ends[-1] / count))).tolist()
    return [batch.take(start, stop) for start, stop in itertools.pairwise(cuts)]
