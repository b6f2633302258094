"""Graphs of a potential whose batches keep changing in size: the plain results, from few captures."""

import pytest
import torch
from runtime import test_awkward_potentials as potentials
from runtime.test_gpu import no_timings, syncs  # noqa: F401
from simulated.work import counted
from toys import molecules, used

from fuseval import AtomisticEvaluator
from fuseval.atomistic.batches import read_batch
from fuseval.atomistic.padding import padded
from fuseval.atomistic.structures import Structures

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:fuseval's .* kernel failed")]


def crystals(sizes):
    """With a field of each kind."""
    batch = molecules(sizes)
    return batch | {
        "cell": (4 * torch.eye(3) + torch.rand(len(sizes), 3, 3)).view(-1, 3),
        "cell_shifts": torch.randint(-1, 2, (batch["edge_index"].shape[1], 3)).float(),
        "ptr": torch.tensor([0, *sizes]).cumsum(0),
    }


def periodic(m, e, b):
    source, target = b["edge_index"]
    shifts = (b["cell_shifts"][:, :, None] * b["cell"].view(-1, 3, 3)[b["batch"][source]]).sum(1)
    lengths = (b["pos"][target] - b["pos"][source] + shifts).norm(dim=1)
    return e.index_add(0, target, 1 / (1 + lengths)) / (b["ptr"][1:] - b["ptr"][:-1])[b["batch"]]


def by_neighbours(m, e, b):
    """Not finite for an atom without neighbours, which only a dummy is."""
    return e / torch.zeros_like(e).index_add(0, b["edge_index"][0], torch.ones_like(e)[b["edge_index"][0]])


def passes(device, quirk, count, smallest=1):
    """Compares that many passes, each over other structures, with the plain ones."""
    torch.manual_seed(0)
    plain = AtomisticEvaluator(potentials.Awkward(quirk), [], keep_pairs=True, tune=False)
    torch.manual_seed(0)
    graphed = AtomisticEvaluator(potentials.Awkward(quirk).to(device), [], keep_pairs=True, graphs=True)
    for _ in range(count):
        sizes = torch.randint(smallest, 9, (40,)).split([4] * 10)
        graphed.loader = plain.loader = [crystals(some.tolist()) for some in sizes]
        potentials.same(graphed, plain)
        assert "graphs" in used(graphed), graphed.explain()
    return graphed


@pytest.mark.parametrize(("chunk", "most"), [(300, 12), (10_000, 4)])
def test_changing_sizes_take_few_captures(sim, monkeypatch, chunk, most):
    monkeypatch.setattr("fuseval.runtime.routes.chunk_cost", lambda *_: chunk)
    with counted() as counts:
        graphed = passes(sim, periodic, 12)
    assert 0 < counts.captures <= most
    assert syncs(graphed, sim) <= 3


@pytest.mark.parametrize("kernels", ["torch", "triton"])
def test_a_dummy_that_is_not_finite_does_no_harm(gpu, monkeypatch, kernels):
    monkeypatch.setenv("FUSEVAL_BACKEND", kernels)
    passes(gpu, by_neighbours, 2, smallest=2)


def test_nothing_is_padded_if_a_nan_would_spread(gpu):
    passes(gpu, lambda m, e, b: e + by_neighbours(m, e, b).sum() * 0, 2, smallest=2)


MIXING = ["batch mean", "number of structures", "largest structure"]


@pytest.mark.parametrize("name", [*MIXING, "within a structure", "tied into the graph", "negative index"])
def test_models_that_read_the_whole_batch(gpu, name):
    passes(gpu, potentials.ZOO[name][0], 1)


def test_the_order_of_the_keys_does_not_matter(gpu, monkeypatch):
    monkeypatch.setattr("fuseval.runtime.routes.chunk_cost", lambda *_: 1 << 10)
    monkeypatch.setattr("fuseval.runtime.passes.read_ahead", lambda budget: 1)
    evaluators = potentials.twins(potentials.ZOO["well-behaved"][0], graphs=True)
    batch = evaluators[0].loader[0]
    swapped = {"forces": None} | {key: None for key in batch if key not in ("pos", "forces")} | batch
    for evaluator in evaluators:
        evaluator.model.to(gpu)
        evaluator.loader = [batch, swapped]
    potentials.same(*evaluators)
    assert "graphs" in used(evaluators[0])


@pytest.mark.parametrize("sizes", [[1], [1, 1, 1], [2], [1, 7, 3], [12], [5] * 16, [20, 30]])
def test_the_padding_is_a_valid_batch(sizes):
    batch = crystals(sizes)
    whole = padded(Structures(*read_batch(batch, None)))
    fields = whole.fields
    found = Structures(whole.template, fields, whole.convention).shape
    assert found.atoms.tolist() == whole.shape.atoms.tolist() and found.edges.tolist() == whole.shape.edges.tolist()
    for name, value in batch.items():
        assert torch.equal(fields[name][tuple(map(slice, value.shape))], value)
    source, target = fields["edge_index"][:, batch["edge_index"].shape[1] :]
    assert ((fields["pos"][source] - fields["pos"][target]).norm(dim=1) > 0).all()
    assert (target.bincount() <= 8 * max(sizes)).all()
