"""Launches, host syncs and bytes moved in a repeated pass on the simulated device. They are counts, not times.

`python benchmarks/counts.py [NAME ...]` prints them, and fails where one has grown past counts.json. `--save` rewrites
that. The device has what a GPU with Triton and the CUDA extension has.
"""

import argparse
import json
import os
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

os.environ["TRITON_INTERPRET"] = "1"
sys.path.append(str(Path(__file__).parents[1] / "tests"))

import flowpde.trainers
import pytest
import simulated.device
import torch
import workloads
import xnn.common.benchmark as xnn
from simulated.work import counted

import fuseval
from fuseval.compiler.triton import kernel
from fuseval.runtime import graphs, planner

SAVED = Path(__file__).with_suffix(".json")
SLACK = 1.02
# The interpreter's time goes by the block. No count depends on values, so only those blocks run that a check reads:
# all of a small piece, and those of a potential's first batch.
BLOCK = 1 << 14
BLOCKS_OF_A_FIRST_BATCH = 56


class Row(NamedTuple):
    workload: str
    graphs: bool = False
    n_steps: int = 50


# Bytes are compared by ratio, so a shorter solve will do. The check weighs more in it, which counts against us.
ROWS = {
    "mlp": Row("mlp"),
    "mlp-graphs": Row("mlp", graphs=True),
    "schnet": Row("schnet"),
    "painn": Row("painn"),
    "unet": Row("unet", n_steps=10),
    "dit": Row("dit", n_steps=10),
}


def sides(row):
    """The reference's pass, and ours."""
    if row.workload in workloads.FLOWS:
        simulated.device.blocks_that_run = 0
        objective, loader, options = workloads.flow(row.workload, "sim")
        reference = flowpde.trainers.FlowEvaluator(objective, loader, n_steps=row.n_steps, **options)
        return reference, fuseval.FlowEvaluator(objective, loader, n_steps=row.n_steps, graphs=row.graphs, **options)
    simulated.device.blocks_that_run = BLOCKS_OF_A_FIRST_BATCH
    model, loader, targets = workloads.potential(row.workload, "sim")
    ours = fuseval.AtomisticEvaluator(model, loader, targets, graphs=row.graphs)
    return lambda: xnn.score(xnn.collect_predictions(model, loader, "sim", targets), ["mae", "rmse"]), ours


def measure(name):
    reference, ours = sides(ROWS[name])
    with counted() as theirs:
        reference()
    ours()
    with counted() as own:
        ours()
    counts = {"launches": own.launches, "syncs": own.syncs, "bytes": round(own.bytes / theirs.bytes, 3)}
    figures = theirs.launches, own.launches, theirs.syncs, own.syncs, counts["bytes"]
    print(f"{name:<12}", *(f"{figure:>10}" for figure in figures), flush=True)
    return counts


def prepare():
    os.environ |= {"FUSEVAL_BACKEND": "triton", "FUSEVAL_STRICT": "1"}
    simulated.device.use_cuda_kernels(pytest.MonkeyPatch())
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", RuntimeWarning)  # NumPy's, on the values of blocks that did not run
    warnings.filterwarnings("error", "fuseval's .* kernel failed")
    kernel.BLOCK = BLOCK
    planner.clock = lambda: 0.0  # its timings say nothing, so the usual plan stays
    graphs.MOST_BYTES = 1 << 32  # the simulated pool reuses no memory


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(ROWS))
    parser.add_argument("--save", action="store_true")
    options = parser.parse_args()
    prepare()
    print(f"{'':<12}", f"{'launches':>21}", f"{'host syncs':>21}", f"{'bytes':>10}")
    print(f"{'':<12}", *(f"{word:>10}" for word in ("reference", "ours", "reference", "ours", "ratio")))
    saved = json.loads(SAVED.read_text())
    counts = {name: measure(name) for name in options.names}
    if options.save:
        SAVED.write_text(json.dumps(saved | counts, indent=2) + "\n")
    elif grown := [f"{n} {key}" for n, row in counts.items() for key in row if row[key] > SLACK * saved[n][key]]:
        sys.exit(f"These have grown: {', '.join(grown)}.")


if __name__ == "__main__":
    main()
