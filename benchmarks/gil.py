"""The share of a repeated pass that may hold Python's lock: `python benchmarks/gil.py unet dit mace`.

It is the time outside our C++ kernels, on one thread. That is an upper bound, since torch's ops release the lock too.
"""

import sys
import time

import torch
from test_calls import sides

from fuseval.ops.dispatch import cpu_kernels

ROUNDS = 3


def time_the_kernels():
    """Returns a list that gets the duration of each call."""
    durations = []

    def timed(kernel):
        def call(*arguments):
            begin = time.perf_counter()
            result = kernel(*arguments)
            durations.append(time.perf_counter() - begin)
            return result

        return call

    for name, kernel in vars(cpu_kernels()).copy().items():
        if callable(kernel) and name != "in_parallel":
            setattr(cpu_kernels(), name, timed(kernel))
    return durations


if __name__ == "__main__":
    torch.set_num_threads(1)
    durations = time_the_kernels()
    for name in sys.argv[1:]:
        evaluator, _ = sides(name, torch.device("cpu"), None)
        evaluator()
        durations.clear()
        begin = time.perf_counter()
        for _ in range(ROUNDS):
            evaluator()
        print(f"{name}: at most {1 - sum(durations) / (time.perf_counter() - begin):.0%}")
