"""Validate a flow after every epoch of a plain training loop, and keep the best weights."""

import copy

import torch
from torch.utils.data import DataLoader

from fuseval import FlowEvaluator, VelocityField


class Velocity(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Conv1d(3, 32, 5, padding=2), torch.nn.SiLU(), torch.nn.Conv1d(32, 1, 1)
        )

    def forward(self, x, condition, t):
        return self.layers(torch.cat([x, condition, t.view(-1, 1, 1).expand_as(x)], 1))


def loader(samples):
    """A toy problem: the target is the input, shifted and doubled."""
    return DataLoader([{"input": u, "target": 2 * u.roll(1, -1)} for u in torch.randn(samples, 1, 32)], 32)


def flow_matching_loss(model, batch):
    target = batch["target"]
    noise, t = torch.randn_like(target), torch.rand(len(target))
    return (model(noise.lerp(target, t[:, None, None]), batch["input"], t) - (target - noise)).square().mean()


if __name__ == "__main__":
    model, training = Velocity(), loader(512)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    evaluator, best = FlowEvaluator(VelocityField(model), loader(64), n_steps=20), None
    for epoch in range(6):
        for batch in training:
            optimizer.zero_grad()
            flow_matching_loss(model, batch).backward()
            optimizer.step()
        print(epoch, evaluator())
        if best is None or evaluator.report().compare(best)["rel_l2"].high < 0:
            best, weights = evaluator.report(), copy.deepcopy(model.state_dict())
