"""Launches, host syncs and bytes moved in a repeated pass on the simulated device. They are counts, not times.

`python benchmarks/counts.py [NAME ...]` prints them, and fails where one has grown past counts.json. `--save` rewrites
that. The generated kernels and those for scoring fields run in Triton's interpreter.
"""

import argparse
import json
import os
import sys
import warnings
from pathlib import Path

os.environ["TRITON_INTERPRET"] = "1"
sys.path.append(str(Path(__file__).parents[1] / "tests"))

import flowpde.trainers
import simulated.device  # noqa: F401
import torch
import workloads
import xnn.common.benchmark as xnn
from simulated.work import counted

import fuseval
from fuseval.compiler.triton import kernel
from fuseval.runtime import graphs, planner

SAVED = Path(__file__).with_suffix(".json")
SLACK = 1.02
# name: (workload, options for both sides, for ours alone). Bytes are compared by ratio, so a short solve is enough.
ROWS = {
    "mlp": ("mlp", {}, {}),
    "mlp-graphs": ("mlp", {}, {"graphs": True}),
    "schnet": ("schnet", {}, {}),
    "schnet-graphs": ("schnet", {}, {"graphs": True}),
    "painn": ("painn", {}, {}),
    "unet": ("unet", {"n_steps": 5, "max_batches": 2}, {}),
    "dit": ("dit", {"n_steps": 5}, {}),
}


def sides(workload, shared, engine):
    if workload in workloads.FLOWS:
        objective, loader, options = workloads.flow(workload, "sim")
        reference = flowpde.trainers.FlowEvaluator(objective, loader, **options, **shared)
        return reference, fuseval.FlowEvaluator(objective, loader, **options, **shared, **engine)
    model, loader, targets = workloads.potential(workload, "sim")
    ours = fuseval.AtomisticEvaluator(model, loader, targets, **engine)
    return lambda: xnn.score(xnn.collect_predictions(model, loader, "sim", targets), ["mae", "rmse"]), ours


def measure(name):
    reference, ours = sides(*ROWS[name])
    with counted() as theirs:
        reference()
    ours()
    with counted() as own:
        ours()
    counts = {"launches": own.launches, "syncs": own.syncs, "bytes": round(own.bytes / theirs.bytes, 3)}
    print(f"{name:<14}{theirs.launches:>10}{own.launches:>6}{theirs.syncs:>10}{own.syncs:>6}{counts['bytes']:>8.2f}")
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(ROWS))
    parser.add_argument("--save", action="store_true")
    options = parser.parse_args()
    os.environ.setdefault("FUSEVAL_BACKEND", "triton")
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", module="triton")
    kernel.BLOCK = 1 << 18  # the interpreter's time goes by the block
    planner.clock = lambda: 0.0  # its timings say nothing, so the usual plan stays
    graphs.MOST_BYTES = 1 << 32  # the simulated pool reuses no memory
    print(
        f"{'':<14}{'launches':>16}{'host syncs':>16}{'bytes':>8}\n{'':<14}{'reference  ours':>16}{'reference  ours':>16}{'ratio':>8}"
    )
    saved = json.loads(SAVED.read_text())
    counts = {name: measure(name) for name in options.names}
    if options.save:
        SAVED.write_text(json.dumps(saved | counts, indent=2) + "\n")
    elif grown := [f"{n} {key}" for n, row in counts.items() for key in row if row[key] > SLACK * saved[n][key]]:
        sys.exit(f"These have grown: {', '.join(grown)}.")


if __name__ == "__main__":
    main()
