"""What rollouts gain, and what weights and layouts cost: `python benchmarks/surrogates.py PART`.

The parts are scoring, rollouts and well. The last needs `the_well` and `wandb`.
Candidates take turns, and each one's best time counts.
"""

import argparse
import functools
import tempfile
import time

import torch
from torch import nn
from torch.utils.data import DataLoader

from fuseval import FlowEvaluator, RolloutEvaluator, VelocityField, score_ensemble, score_fields

LEADS = 20
METRICS = ["vrmse", "nrmse", "rmse"]


def best_times(candidates, clock, seconds=2.0):
    best = dict.fromkeys(candidates, float("inf"))
    for candidate in candidates.values():
        candidate()
    end = time.perf_counter() + seconds
    rounds = 0
    while rounds < 3 or time.perf_counter() < end:
        rounds += 1
        for name, candidate in candidates.items():
            begin = clock()
            candidate()
            best[name] = min(best[name], clock() - begin)
    return best


def scoring(clock):
    five = functools.partial(score_fields, metrics=None)
    cases = [("five metrics", five, (), shape) for shape in [(16, 2, 32, 32), (16, 4, 128, 128), (8, 5, 256, 256)]]
    cases += [("vrmse", functools.partial(score_fields, metrics="vrmse"), (), (16, 4, 128, 128))]
    cases += [("five metrics", five, (), (2, 4, 64, 64, 64)), ("ensemble", score_ensemble, (16,), (8, 3, 64, 64))]
    for name, score, members, shape in cases:
        pair = torch.randn(*members, *shape), torch.randn(shape)
        last = [values.movedim(1 - len(shape), -1).contiguous() for values in pair]
        candidates = {
            "plain": functools.partial(score, *pair),
            "weights": functools.partial(score, *pair, weights=torch.rand(shape[2:]) + 0.1),
            "channels last": functools.partial(score, *last, layout="b*c"),
        }
        times = best_times(candidates, clock, 1.0)
        plain = times.pop("plain")
        costs = ", ".join(f"{kind} {seconds / plain:.2f}x" for kind, seconds in times.items())
        print(f"{name} on {shape}: {1e3 * plain:.2f} ms; {costs}")


def network(inputs, width):
    layers = [
        layer for _ in range(3) for layer in (nn.Conv2d(width, width, 3, padding=1), nn.GroupNorm(4, width), nn.SiLU())
    ]
    return nn.Sequential(nn.Conv2d(inputs, width, 3, padding=1), *layers, nn.Conv2d(width, 3, 3, padding=1))


def velocity(model, x, condition, t):
    return model(torch.cat([x, condition], 1))


def rollouts(clock):
    for width, size, batch in [(16, 16, 4), (32, 32, 8), (64, 32, 8)]:
        model = network(6, width)
        states = torch.randn(4 * batch, 2 + LEADS, 3, size, size)
        trajectories = DataLoader([{"input": own[:2], "target": own[2:]} for own in states], batch)
        steps = DataLoader([{"input": own[0], "target": own[1]} for own in states], batch)
        candidates = {}
        for tune in (True, False):
            candidates["rollout", tune] = RolloutEvaluator(model, trajectories, metrics=METRICS, tune=tune)
            field = VelocityField(model, velocity)
            candidates["flow", tune] = FlowEvaluator(field, steps, n_steps=LEADS, metrics=METRICS, tune=tune)
        times = best_times(candidates, clock)
        rollout, flow = (times[kind, False] / times[kind, True] for kind in ("rollout", "flow"))
        print(
            f"width {width} on {size}²: a rollout gains {rollout:.2f}x, a flow {flow:.2f}x; share {rollout / flow:.2f}"
        )


def pearson(prediction, target):
    """The mean over channels, which come last."""
    x, y = (values.flatten(1, -2) for values in (prediction, target))
    return torch.cosine_similarity(x - x.mean(1, keepdim=True), y - y.mean(1, keepdim=True), 1).mean(1)


def well(clock):
    """Neither side draws plots. For The Well's default metrics, ours are the nearest that we have."""
    from well_data import data_module, their_loop

    defaults = [*METRICS, "rel_max", "spectral_low", "spectral_mid", "spectral_high", pearson]
    for width, size in [(32, 32), (64, 64)]:
        with tempfile.TemporaryDirectory() as folder:
            data = data_module(folder, 8, 2 + LEADS, size, 4)
            loader = data.rollout_val_dataloader()
            model = network(7, width)
            for name, metrics in {"three": METRICS, "its default": defaults}.items():
                theirs = their_loop(model, data, folder, LEADS, every_metric=metrics is defaults)
                candidates = {
                    "ours": RolloutEvaluator(model, loader, normalizer=data.train_dataset.norm, metrics=metrics),
                    "theirs": functools.partial(theirs, loader),
                }
                times = best_times(candidates, clock)
                gain = times["theirs"] / times["ours"]
                print(f"width {width} on {size}², {name} metrics: {gain:.2f}x The Well's loop")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (scoring, rollouts, well)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--cpu-time", action="store_true", help="use one thread and its CPU time, for a busy machine")
    options = parser.parse_args()
    torch.manual_seed(0)
    if options.cpu_time:
        torch.set_num_threads(1)
    parts[options.part](time.process_time if options.cpu_time else time.perf_counter)
