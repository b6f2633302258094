"""Small models and data that many tests share."""

import torch
from torch import nn

from fuseval import FlowEvaluator, VelocityField
from fuseval.compiler import CompiledCall, Input, Optimizations, Snapshot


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


def used(evaluator):
    """The optimizations of the last call."""
    return evaluator.explain().optimizations


def scope(evaluator):
    """What was compiled in the last call: "CALL", "MODULES" or "NOTHING"."""
    (section,) = evaluator.explain().sections
    return section.scope.name


def compiled(function, inputs, second=None, **optimizations):
    """Compile `function`, which returns a dict, from a trace on `inputs` and one on `second`, if that is given.

    Returns the compiled function, which takes a list, and the names of what each call of that runs.
    """

    def flat(*tensors):
        outputs = function(*tensors)
        return list(outputs.values()), tuple(outputs)

    call = CompiledCall(flat, [Input()] * len(inputs), Snapshot(), Optimizations(**optimizations))
    bound = call.look(inputs, [second] if second else [])
    return lambda values: dict(zip(bound.recording.structure, call(*values)[0], strict=True)), bound.program.graph.names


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
