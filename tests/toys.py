"""Small models and data that many tests share."""

import re

import torch
from torch import nn

from fuseval import FlowEvaluator, VelocityField
from fuseval.engine.program import Code, Program
from fuseval.engine.tape import Role, Tape


class Formula(nn.Module):
    """A velocity `function(x, condition, t)`, with one parameter to give it a device and a dtype."""

    def __init__(self, function):
        super().__init__()
        self.function, self.gain = function, nn.Parameter(torch.ones(()))

    def forward(self, x, condition, t):
        return self.gain * self.function(x, condition, t.view(-1, *[1] * (x.dim() - 1)))


def towards_condition(x, condition, t):
    return condition - x


def echo(predictions, targets, batch_size=2, device="cpu", **options):
    """An evaluator whose samples are `predictions`: one Euler step of `condition - x`."""
    loader = [
        {"input": p, "target": y} for p, y in zip(predictions.split(batch_size), targets.split(batch_size), strict=True)
    ]
    return FlowEvaluator(VelocityField(Formula(towards_condition)).to(device), loader, n_steps=1, **options)


class Net(nn.Module):
    def __init__(self, size=8, width=32):
        super().__init__()
        self.time = nn.Sequential(nn.Linear(1, width), nn.SiLU())
        self.encode, self.lift, self.out = (nn.Linear(size, width), nn.Linear(size, width), nn.Linear(width, size))

    def forward(self, x, condition, t):
        return self.out(torch.tanh(self.lift(x) + self.encode(condition) + self.time(t.view(-1, 1, 1))))


def fields(count=22, shape=(1, 8)):
    generator = torch.Generator().manual_seed(1)
    return [{key: torch.randn(shape, generator=generator) for key in ("input", "target")} for _ in range(count)]


def kept(evaluator):
    """The levers that the last call used."""
    return {name.strip() for name in re.findall(r"^  (.{21}) kept", evaluator.explain(), re.MULTILINE)}


def traced(function, inputs, plan, row_counts=()):
    """Record `function(*inputs)`. Returns its replay, which takes a list, and what each call of that runs."""
    tape = Tape([(value, Role.STATE) for value in inputs])
    with tape.watching():
        outputs = function(*inputs)
    code = Code(tape, {name: tape.slot(value) for name, value in outputs.items()}, plan, row_counts)
    replay = Program(code, tape.weights, [0.0], inputs[0].device).given([])
    nodes = code.stages[Role.STATE].module.graph.nodes
    return lambda values: replay(values, 0.0), [node.target for node in nodes if node.op == "call_function"]


def molecules(sizes, **fields):
    """A batch as a plain dict, fully connected within each structure."""
    counts = torch.tensor(sizes)
    owner = torch.arange(len(sizes)).repeat_interleave(counts)
    edges = ((owner[:, None] == owner) & ~torch.eye(len(owner), dtype=torch.bool)).nonzero().T
    return {
        "pos": torch.randn(len(owner), 3),
        "atomic_numbers": torch.tensor([1, 6, 8])[torch.randint(3, owner.shape)],
        "batch": owner,
        "n_atoms": counts,
        "edge_index": edges.contiguous(),
        "energy": torch.randn(len(sizes), dtype=torch.float64),
        "forces": torch.randn(len(owner), 3),
    } | fields


class Replay(nn.Module):
    """Predicts what the batch holds under `predicted_<target>`."""

    def forward(self, batch):
        return {key.removeprefix("predicted_"): value for key, value in batch.items() if key.startswith("predicted_")}


class Springs(nn.Module):
    """A small message-passing potential. `atomic` may be overridden to misbehave."""

    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(9, 16), nn.Linear(16, 1)
        self.filter = nn.Sequential(nn.Linear(1, 16), nn.SiLU(), nn.Linear(16, 16))

    def atomic(self, features, batch):
        return self.out(features)[:, 0]

    def forward(self, batch):
        pos, (source, target) = batch["pos"].requires_grad_(), batch["edge_index"]
        h = self.embed(batch["atomic_numbers"])
        messages = h[source] * self.filter((pos[source] - pos[target]).norm(dim=1, keepdim=True))
        atomic = self.atomic(h.index_add(0, target, messages), batch)
        energy = atomic.new_zeros(len(batch["n_atoms"])).index_add(0, batch["batch"], atomic)
        forces = -torch.autograd.grad(energy.sum(), pos)[0] if energy.requires_grad else torch.zeros_like(pos)
        return {"energy": energy, "forces": forces}
