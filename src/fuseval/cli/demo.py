"""`fuseval demo`: train three small models, and validate them as they learn."""

import argparse
import importlib
import time
from pathlib import Path

import torch
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset

from .. import AtomisticEvaluator, FlowEvaluator, RolloutEvaluator, VelocityField
from .demo_models import PairPotential, Velocity, burgers, clusters, stepper


def run(options: argparse.Namespace) -> None:
    if options.epochs < 1:
        raise ValueError(f"--epochs is {options.epochs}; expected at least 1")
    folder = None if options.plots is None else Path(options.plots)
    if folder:
        importlib.import_module("fuseval.report.plots")  # a missing matplotlib shows now, not after the training
        folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    _flow(options.epochs, folder)
    _rollout(folder)
    _potential(folder)
    if folder:
        print(f"\nThe plots are in {folder}.")


def _flow(epochs: int, folder: Path | None) -> None:
    print("A flow-matching surrogate for Burgers' equation: from the initial state to the state with shocks.\n")
    start, end = burgers(2176).unbind(1)
    mean = end.mean()
    std = end.std()
    inputs = start / start.std()
    targets = (end - mean) / std
    training = DataLoader(TensorDataset(inputs[128:], targets[128:]), 32, shuffle=True)
    validation = DataLoader(TensorDataset(inputs[:128], targets[:128]), 32)
    model = Velocity()
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=epochs * len(training))
    evaluator = FlowEvaluator(
        VelocityField(model),
        validation,
        target_key=1,
        condition_key=0,
        n_steps=20,
        normalizer=(mean, std),
        metrics=["rel_l2", "rel_max"],
    )

    print("epoch  training loss  sampled rel_l2  validation time")
    for epoch in range(1, epochs + 1):
        total = 0.0
        for condition, target in training:
            noise = torch.randn_like(target)
            t = torch.rand(len(target))
            loss = mse_loss(model(noise.lerp(target, t[:, None, None]), condition, t), target - noise)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            total += loss.item() / len(training)
        began = time.perf_counter()
        error = evaluator()["rel_l2"]
        print(f"{epoch:5}  {total:13.4f}  {error:14.4f}  {1000 * (time.perf_counter() - began):12.0f} ms", flush=True)
    print(f"\n{evaluator.explain()}")

    sweep = evaluator.sweep(n_steps=[2, 5, 10, 20], solver=["euler", "midpoint"])
    print(f"\nError against cost:\n\n{sweep}")
    evaluator.ensemble_size = 8
    evaluator.keep_worst = 2
    evaluator.metrics += ["crps", "coverage_50", "adjusted_ratio"]
    evaluator()
    print(f"\nAn ensemble of eight:\n\n{evaluator.report()}")
    if folder:
        evaluator.report().plot(folder / "flow.png")
        sweep.plot(folder / "sweep.png")


def _rollout(folder: Path | None) -> None:
    print("\nA deterministic model of the same equation, trained on single steps and rolled out over ten.\n")
    states = burgers(320, leads=10)
    before = states[64:, :-1].flatten(0, 1)
    changes = states[64:].diff(dim=1).flatten(0, 1)
    model = stepper()
    optimizer = torch.optim.Adam(model.parameters())
    picks = torch.randint(len(before), (400, 32))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=len(picks))
    for rows in picks:
        optimizer.zero_grad()
        mse_loss(model(before[rows]), changes[rows]).backward()
        optimizer.step()
        schedule.step()
    evaluator = RolloutEvaluator(
        model,
        [{"input": batch[:, :1], "target": batch[:, 1:]} for batch in states[:64].split(32)],
        increments=True,
        metrics=["vrmse", "integral_drift"],
        threshold=0.005,
        spectra=True,
        keep_worst=1,
    )
    evaluator()
    print(evaluator.report())
    if folder:
        evaluator.report().plot(folder / "rollout.png")


def _potential(folder: Path | None) -> None:
    print("\nA pair potential, fitted to Morse clusters of copper and silver.\n")
    training, validation = ([clusters(16) for _ in range(count)] for count in (20, 16))
    model = PairPotential()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for batch in training * 20:
        out = model(dict(batch))
        loss = mse_loss(out["forces"], batch["forces"]) + mse_loss(
            out["energy"] / batch["n_atoms"], batch["energy"] / batch["n_atoms"]
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    evaluator = AtomisticEvaluator(model, validation, groups="kind", keep_pairs=True)
    evaluator()
    print(evaluator.report())
    if folder:
        evaluator.report().plot(folder / "potential.png")
