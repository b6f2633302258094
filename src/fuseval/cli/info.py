"""`fuseval info`: the back ends in use, and why."""

import argparse
import importlib.util
import os
from pathlib import Path

import torch

from .. import __version__
from ..ops.dispatch import choose, has_cuda_kernels
from .check import run_checks


def _without_cuda_kernels() -> str:
    """The build leaves its reason beside the compiled modules."""
    spec = importlib.util.find_spec("fuseval._C")
    note = Path(spec.origin).with_name("why_no_cuda.txt") if spec and spec.origin else None
    reason = f" ({note.read_text()})" if note and note.exists() else ""
    return f"not built{reason}. On a GPU, E0 and error sums run in torch."


def run(options: argparse.Namespace) -> None:
    print(f"fuseval {__version__}, torch {torch.__version__}, {torch.get_num_threads()} threads")
    device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    kinds = ["cpu", *([device.type] if device else [])]
    chosen = {kind: choose(kind, os.environ.get("FUSEVAL_BACKEND")) for kind in kinds}
    for kind, (name, reason) in chosen.items():
        print(f"{kind}: {name} ({reason})")
    if "cuda" not in kinds:
        print("cuda: torch sees no device")
    print(f"CUDA extension: {'built' if has_cuda_kernels() else _without_cuda_kernels()}")
    if options.require and options.require not in [name for name, _ in chosen.values()]:
        raise ValueError(f"the {options.require} back end is not in use")
    if options.check:
        run_checks(torch.empty(0, device=device or "cpu").device)
