"""The share of a repeated pass that holds Python's lock, on one thread: `python benchmarks/gil.py unet dit mace`.

py-spy samples this process twice over: once throughout, and once only where the lock is held.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from test_calls import sides

SECONDS = 15
PY_SPY = Path(sys.executable).with_name("py-spy")


def sampler(path, option):
    options = "--nonblocking", "--format=raw", "--rate=200", f"--duration={SECONDS}", f"--output={path}", option
    return subprocess.Popen([PY_SPY, "record", f"--pid={os.getpid()}", *options], stdout=subprocess.DEVNULL)


def samples_in_passes(path):
    stacks = [line.rpartition(" ") for line in path.read_text().splitlines()]
    return sum(int(count) for stack, _, count in stacks if "fuseval/" in stack)


def share_with_the_lock(evaluator, folder):
    paths = folder / "held", folder / "all"
    samplers = list(map(sampler, paths, ("--gil", "--idle")))
    while any(process.poll() is None for process in samplers):
        evaluator()
    held, total = map(samples_in_passes, paths)
    return held / total


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[1:]:
        evaluator, _ = sides(name, torch.device("cpu"), None)
        evaluator()
        with tempfile.TemporaryDirectory() as folder:
            print(f"{name}: {share_with_the_lock(evaluator, Path(folder)):.1%}")
