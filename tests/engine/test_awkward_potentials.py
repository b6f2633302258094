"""Whatever a potential does, tuning gives the pairs of `tune=False`."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from toys import Springs, kept, molecules

from fuseval import AtomisticEvaluator


class Awkward(Springs):
    def __init__(self, quirk):
        super().__init__()
        self.quirk, self.calls = quirk, 0

    def atomic(self, features, batch):
        return self.quirk(self, super().atomic(features, batch), batch)


def counting(m, e, b):
    m.calls += 1
    return e * m.calls


def scatter(e, b):
    return e.new_zeros(len(b["n_atoms"])).index_add(0, b["batch"], e)


FUSED = {"fusion", "lanes", "rows per call"}
EAGER = {"autograd", "lanes", "rows per call"}
WHOLE = EAGER - {"rows per call"}
ZOO = {
    "well-behaved": (lambda m, e, b: e, FUSED),
    "within a structure": (lambda m, e, b: e * scatter(e, b)[b["batch"]], FUSED),
    "tied into the graph": (lambda m, e, b: e + b["pos"].sum() * 0.0, FUSED),
    "checks its input": (lambda m, e, b: e if (b["atomic_numbers"] > 0).all() else -e, FUSED),
    "counts structures on the host": (lambda m, e, b: e + e.new_zeros(int(b["batch"].max()) + 1)[b["batch"]], FUSED),
    "counts atoms": (lambda m, e, b: e / b["batch"].bincount().repeat_interleave(b["n_atoms"]), FUSED),
    "a loss on the side": (lambda m, e, b: (e, 0.1 * e.square().mean() + 1)[0], FUSED),
    "that loss above a threshold": (lambda m, e, b: e + (e.square().mean() - 1e30).clamp(min=0).nan_to_num(), WHOLE),
    "negative index": (lambda m, e, b: e * m.embed.weight[b["atomic_numbers"] - 9, 0], FUSED - {"fusion"}),
    "selects by element": (
        lambda m, e, b: e.index_put((b["atomic_numbers"] == 1,), 2 * e[b["atomic_numbers"] == 1]),
        EAGER,
    ),
    "loops over structures": (
        lambda m, e, b: torch.cat([part.cumsum(0) for part in e.split(b["n_atoms"].tolist())]),
        EAGER,
    ),
    "batch mean": (lambda m, e, b: e - e.mean(), WHOLE),
    "rescale above a threshold": (lambda m, e, b: e / (e.abs().max() / 3).clamp(min=1), WHOLE),
    "branch on the batch": (lambda m, e, b: e if e.abs().max() < 3 else e / 2, WHOLE),
    "number of structures": (lambda m, e, b: e / len(b["n_atoms"]), WHOLE),
    "noise": (lambda m, e, b: e * torch.rand_like(e), set()),
    "counter": (counting, set()),
}


def twins(quirk, **options):
    evaluators = []
    for tune in (True, False):
        torch.manual_seed(0)
        loader = [molecules(torch.randint(1, 9, (4,)).tolist()) for _ in range(9)]
        evaluators.append(AtomisticEvaluator(Awkward(quirk), loader, keep_pairs=True, tune=tune, **options))
    return evaluators


def same(tuned, plain):
    assert tuned() == pytest.approx(plain(), rel=1e-5), tuned.explain()
    torch.testing.assert_close(tuned.report().pairs, plain.report().pairs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ZOO)
@pytest.mark.parametrize("from_the_start", [True, False])
def test_the_zoo(every_lever, name, from_the_start):
    quirk, levers = ZOO[name]
    evaluators = twins(quirk if from_the_start else ZOO["well-behaved"][0])
    for _ in range(3):
        same(*evaluators)
        for evaluator in evaluators:
            evaluator.model.quirk = quirk
            evaluator.model.out.weight.data *= 1.1
    if from_the_start:
        assert kept(evaluators[0]) >= levers and ("rows per call" in levers) == (
            "rows per call" in kept(evaluators[0])
        ), evaluators[0].explain()


def test_isolated_atoms_at_the_start_hide_nothing(every_lever):
    evaluators = twins(ZOO["rescale above a threshold"][0])
    atom = molecules([1, 1])
    for evaluator in evaluators:
        evaluator.loader.insert(0, atom)
    same(*evaluators)
    assert kept(evaluators[0]) == WHOLE


@pytest.mark.parametrize("only_for_large", [False, True])
def test_a_dict_in_the_batch(every_lever, only_for_large):
    def charged(m, e, b):
        return e if only_for_large and b["energy"].max() < 1e5 else e + (b.get("meta") or {}).get("charge", 0)

    evaluators = twins(charged)
    for evaluator in evaluators:
        evaluator.loader[6]["energy"] += 1e6 * only_for_large
        for number, batch in enumerate(evaluator.loader):
            batch["meta"] = {"charge": number // 5}
    same(*evaluators), same(*evaluators)


def test_one_structure_is_just_run():
    model, calls = Springs(), []
    model.register_forward_hook(lambda *_: calls.append(None))
    evaluator = AtomisticEvaluator(model, [molecules([300])])
    evaluator()
    assert len(calls) == 1 and "too short" in evaluator.explain()


def test_a_slow_start_does_not_cost_the_main_levers_their_trial(monkeypatch):
    clock = SimpleNamespace(perf_counter=itertools.chain([0], itertools.count(100, 0.004)).__next__)
    monkeypatch.setattr("fuseval.engine.trials.time", clock)
    ticks = itertools.count(0, 0.01)
    monkeypatch.setattr("fuseval.engine.passes.now", lambda device: next(ticks))
    monkeypatch.delenv("FUSEVAL_BACKEND", raising=False)
    evaluator = twins(ZOO["well-behaved"][0])[0]
    evaluator()
    assert "fusion" in kept(evaluator), evaluator.explain()


def test_huge_structures_are_not_probed_three_at_a_time(every_lever, monkeypatch):
    monkeypatch.setattr("fuseval.engine.trials._PROBE_MEMORY", 0)
    evaluators = twins(ZOO["well-behaved"][0])
    for evaluator in evaluators:
        torch.manual_seed(0)
        evaluator.loader = [molecules([9]) for _ in range(4)]
    same(*evaluators)
    assert "too much memory" in evaluators[0].explain() and kept(evaluators[0]) == WHOLE


def test_float64_is_fused_too(every_lever):
    evaluators = twins(ZOO["well-behaved"][0])
    for evaluator in evaluators:
        evaluator.model.double()
        evaluator.loader = [batch | {"pos": batch["pos"].double()} for batch in evaluator.loader]
    assert evaluators[0]() == pytest.approx(evaluators[1](), rel=1e-12)
    assert kept(evaluators[0]) == FUSED


def test_a_large_offset_hides_no_coupling(every_lever):
    evaluators = twins(lambda m, e, b: e - 2000 + 0.01 * len(b["n_atoms"]), targets=["energy"])
    evaluators[0]()
    assert "tuned" in evaluators[0].explain() and "rows per call" not in kept(evaluators[0])


def test_energies_alone_need_no_backward_pass(every_lever):
    evaluators = twins(ZOO["selects by element"][0], targets=["energy"])
    same(*evaluators)
    assert "no backward pass" in evaluators[0].explain()


@pytest.mark.parametrize("odd", ["larger", "single atoms", "extra field", "ambiguous field"])
@pytest.mark.parametrize("stretches", [1, 4])
def test_later_batches_unlike_the_first(every_lever, monkeypatch, odd, stretches):
    monkeypatch.setattr("fuseval.engine.windows._MOST_STRETCHES", stretches)
    monkeypatch.setattr("fuseval.engine.windows.WINDOW_BYTES", 10_000)
    evaluators = twins(ZOO["well-behaved"][0])
    batch = {
        "larger": molecules([40, 2]),
        "single atoms": molecules([1] * 200),
        "extra field": molecules([3, 4], weight=torch.tensor([0, 1])),
        "ambiguous field": molecules([2, 2], marks=torch.ones(4)),
    }[odd]
    for evaluator in evaluators:
        evaluator.loader.insert(6, batch)
    same(*evaluators)
    whole = odd == "ambiguous field" and stretches > 1  # that batch has a plan of its own
    assert kept(evaluators[0]) == (FUSED | WHOLE if whole else FUSED)
    assert ("how 'marks' of the batch divides" in evaluators[0].explain()) == whole


def reversed_edges(m, e, b):
    """Relies on the second half of the edges being the first half reversed."""
    source = b["edge_index"][0]
    return e.index_add(0, source, e[source.roll(len(source) // 2)] * b["edge_attr"])


@pytest.mark.parametrize("order", ["shuffled", "mirrored", "mirrored, and the model knows"])
def test_edges_in_any_order(every_lever, order):
    knows = order.endswith("knows")
    evaluators = twins(reversed_edges if knows else lambda m, e, b: e.index_add(0, b["edge_index"][0], b["edge_attr"]))
    for evaluator in evaluators:
        torch.manual_seed(0)
        for batch in evaluator.loader:
            edges = batch["edge_index"]
            half = edges[:, edges[0] < edges[1]]
            edges = (
                edges[:, torch.randperm(edges.shape[1])] if order == "shuffled" else torch.cat([half, half.flip(0)], 1)
            )
            batch |= {"edge_index": edges, "edge_attr": torch.randn(edges.shape[1])}
    same(*evaluators), same(*evaluators)
    assert kept(evaluators[0]) == (WHOLE if knows else FUSED), evaluators[0].explain()
