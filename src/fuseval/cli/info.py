"""`fuseval info`: the back ends in use, and why."""

import argparse
import os

import torch

from .. import __version__
from ..ops.dispatch import choose, has_cuda_kernels
from .check import run_checks


def run(options: argparse.Namespace) -> None:
    print(f"fuseval {__version__}, torch {torch.__version__}, {torch.get_num_threads()} threads")
    device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    kinds = ["cpu", *([device.type] if device else [])]
    chosen = {kind: choose(kind, os.environ.get("FUSEVAL_BACKEND")) for kind in kinds}
    for kind, (name, reason) in chosen.items():
        print(f"{kind}: {name} ({reason})")
    if "cuda" not in kinds:
        print("cuda: torch sees no device")
    absent = "not built, which needs nvcc at installation; on a GPU, E0 and error sums run in torch"
    print(f"CUDA extension: {'built' if has_cuda_kernels() else absent}")
    if options.require and options.require not in [name for name, _ in chosen.values()]:
        raise ValueError(f"the {options.require} back end is not in use")
    if options.check:
        run_checks(torch.empty(0, device=device or "cpu").device)
