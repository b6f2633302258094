"""What `submit()` costs training, with one thread for training and one for validation.

python benchmarks/background.py
"""

import statistics
import time

import torch
from torch import nn
from torch.utils.data import DataLoader

from fuseval import FlowEvaluator, VelocityField

EPOCHS = 40
EPOCH_SECONDS = 0.3
VALIDATION_SHARE = 0.4


class Velocity(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        hidden = [layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.SiLU())]
        self.layers = nn.Sequential(nn.Linear(129, width), *hidden, nn.Linear(width, 64))

    def forward(self, x, condition, t):
        return self.layers(torch.cat([x, condition, t[:, None]], 1))


def evaluator_of(model, samples, n_steps):
    data = [{"input": u, "target": u.roll(1)} for u in torch.randn(samples, 64)]
    return FlowEvaluator(VelocityField(model), DataLoader(data, 128), n_steps=n_steps)


def timed(function):
    begin = time.perf_counter()
    value = function()
    return time.perf_counter() - begin, value


def stall(width, depth):
    model = Velocity(width, depth)
    evaluator = evaluator_of(model, 8, 1)
    evaluator.submit(cores=1).result()
    copies = []
    stalls = []
    for _ in range(15):
        copies.append(timed(lambda: {name: value.clone() for name, value in model.state_dict().items()})[0])
        seconds, future = timed(lambda: evaluator.submit(cores=1))
        stalls.append(seconds)
        future.result()
        del future
    evaluator.release()
    megabytes = sum(parameter.nbytes for parameter in model.parameters()) / 1e6
    copy = 1e3 * statistics.median(copies)
    print(
        f"{megabytes:.0f} MB in {len(list(model.modules()))} modules: a copy takes {copy:.1f} ms, "
        f"submit() {1e3 * statistics.median(stalls):.1f} ms (floor {1.5 * copy + 5:.1f})"
    )


def whole_run():
    model = Velocity(256, 4)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    x, condition, target = torch.randn(3, 128, 64)

    def train(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            (model(x, condition, torch.rand(128)) - target).square().mean().backward()
            optimizer.step()

    def run(after_epoch):
        for _ in range(EPOCHS):
            train(steps)
            after_epoch()
        evaluator.release()  # waits for the last result, so each run pays for its worker's start

    train(10)
    steps = round(EPOCH_SECONDS * 50 / timed(lambda: train(50))[0])
    evaluator = evaluator_of(model, 1024, 20)
    evaluator()
    wanted = EPOCH_SECONDS * VALIDATION_SHARE / (1 - VALIDATION_SHARE)
    evaluator.n_steps = round(20 * wanted / timed(evaluator)[0])
    ways = {"none": lambda: None, "submit": lambda: evaluator.submit(cores=1), "call": evaluator}
    seconds = {name: [] for name in ways}
    for name in ["none", "submit", "call", "submit", "none"]:
        seconds[name].append(timed(lambda name=name: run(ways[name]))[0])
    none, submit, call = map(min, seconds.values())
    print(f"calls take {1 - none / call:.0%} of a run")
    print(f"with submit() it is {submit / none:.2f}x as long as without validation (floor 1.1)")


if __name__ == "__main__":
    torch.set_num_threads(1)
    for shape in [(256, 4), (128, 50), (2048, 8)]:
        stall(*shape)
    whole_run()
