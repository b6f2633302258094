"""MACE's validation, on our engine.

`python -m fuseval.integrations.mace ARGUMENTS` is `mace_run_train ARGUMENTS` with it.
"""

import importlib
import time
from typing import Any

import torch
from mace.tools.train import MACELoss
from mace.tools.train import evaluate as own_evaluate

from ..atomistic.traversal import own_batches
from ..runtime.runtime import Runtime

_POTENTIALS = "MACE", "ScaleShiftMACE"  # the other classes have outputs that only MACE's own loop knows
# One for all calls, so that an epoch need not trace the model again. It holds on to the last model.
_RUNTIME = Runtime(progress=False)


def evaluate(
    model: torch.nn.Module,
    loss_fn: torch.nn.Module,
    data_loader: Any,
    output_args: dict[str, bool],
    device: torch.device,
) -> tuple[float, dict[str, Any]]:
    """As `mace.tools.evaluate`: the loss, and a dict of errors. MACE's own code reduces the predictions to them."""
    if type(getattr(model, "module", model)).__name__ not in _POTENTIALS:
        return own_evaluate(model, loss_fn, data_loader, output_args, device)
    start = time.time()
    strained = output_args["stress"] or output_args["virials"]
    targets = ["energy"] + ["forces"] * bool(output_args["forces"]) + ["virials"] * bool(strained)
    targets += ["stress"] * bool(output_args["stress"])
    metrics = MACELoss(loss_fn=loss_fn).to(device)
    own_batches(_RUNTIME, model, data_loader, device, targets, "mace", metrics.update)
    loss, errors = metrics.compute()
    errors["time"] = time.time() - start
    return loss, errors


def install() -> None:
    """Make MACE's training loop and its final tables call `evaluate`."""
    for name in ("mace.tools.train", "mace.tools.tables_utils"):
        vars(importlib.import_module(name))["evaluate"] = evaluate


if __name__ == "__main__":
    install()
    importlib.import_module("mace.cli.run_train").main()
