"""Whatever a potential does, tuning gives the pairs of `tune=False`."""

import pytest
import torch
from toys import Springs, molecules, scope

from fuseval import AtomisticEvaluator
from fuseval.runtime.plan import CALLS_PER_TRACE
from fuseval.runtime.planner import Planner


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


def through_ones(m, e, b):
    """A scatter whose index is broadcast by a product, and so goes through float32."""
    values = e[:, None, None] * e.new_tensor([[1, 2], [3, 4]])
    index = (torch.ones_like(values).transpose(0, -1) * b["batch"]).transpose(0, -1).long()
    return e.new_zeros(len(b["n_atoms"]), 2, 2).scatter_add(0, index, values).mean((1, 2))[b["batch"]]


FUSED = {"tracing", "row_fusion", "workers", "regrouping"}
WHOLE = FUSED - {"regrouping"}
STEPS_DOWN = None
ZOO = {
    "well-behaved": (lambda m, e, b: e, FUSED),
    "within a structure": (lambda m, e, b: e * scatter(e, b)[b["batch"]], FUSED),
    "an index times ones": (through_ones, FUSED),
    "an index as a feature": (lambda m, e, b: e + torch.ones_like(e) * b["batch"].float(), WHOLE),
    "tied into the graph": (lambda m, e, b: e + b["pos"].sum() * 0.0, FUSED),
    "checks its input": (lambda m, e, b: e if (b["atomic_numbers"] > 0).all() else -e, FUSED),
    "counts structures on the host": (lambda m, e, b: e + e.new_zeros(int(b["batch"].max()) + 1)[b["batch"]], FUSED),
    "counts atoms": (lambda m, e, b: e / b["batch"].bincount().repeat_interleave(b["n_atoms"]), FUSED),
    "a loss on the side": (lambda m, e, b: (e, 0.1 * e.square().mean() + 1)[0], FUSED),
    "that loss above a threshold": (lambda m, e, b: e + (e.square().mean() - 1e30).clamp(min=0).nan_to_num(), WHOLE),
    "negative index": (lambda m, e, b: e * m.embed.weight[b["atomic_numbers"] - 9, 0], FUSED),
    "selects by element": (
        lambda m, e, b: e.index_put((b["atomic_numbers"] == 1,), 2 * e[b["atomic_numbers"] == 1]),
        WHOLE,
    ),
    "loops over structures": (
        lambda m, e, b: torch.cat([part.cumsum(0) for part in e.split(b["n_atoms"].tolist())]),
        STEPS_DOWN,
    ),
    "batch mean": (lambda m, e, b: e - e.mean(), WHOLE),
    "rescale above a threshold": (lambda m, e, b: e / (e.abs().max() / 3).clamp(min=1), WHOLE),
    "branch on the batch": (lambda m, e, b: e if e.abs().max() < 3 else e / 2, FUSED),
    "number of structures": (lambda m, e, b: e / len(b["n_atoms"]), WHOLE),
    "head of the first structure": (lambda m, e, b: e * m.embed.weight[b["atomic_numbers"][:1], 0], WHOLE),
    "head read on the host": (lambda m, e, b: e * [1, 5, 1][int(b["n_atoms"][0]) % 3], WHOLE),
    "largest structure": (lambda m, e, b: e / b["n_atoms"].max(), WHOLE),
    "position in the batch": (lambda m, e, b: e + 0.01 * b["batch"], WHOLE),
    "flag of any atom": (lambda m, e, b: e + (b["pos"] > 2.5).any(), WHOLE),
    "cuts in a tensor": (
        lambda m, e, b: torch.cat([p.cumsum(0) for p in e.tensor_split(b["n_atoms"].cumsum(0))]),
        STEPS_DOWN,
    ),
    "threshold on the atoms": (lambda m, e, b: e if len(e) < 19 else e.tanh(), WHOLE),
    "noise": (lambda m, e, b: e * torch.rand_like(e), STEPS_DOWN),
    "counter": (counting, STEPS_DOWN),
}


def used(evaluator):
    return evaluator.explain().optimizations - {"kernels"}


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
def test_the_zoo(every_optimization, name, from_the_start):
    quirk, expected = ZOO[name]
    evaluators = twins(quirk if from_the_start else ZOO["well-behaved"][0])
    for _ in range(3):
        same(*evaluators)
        for evaluator in evaluators:
            evaluator.model.quirk = quirk
            evaluator.model.out.weight.data *= 1.1
    if from_the_start:
        outcome = used(evaluators[0]) if scope(evaluators[0]) == "CALL" else STEPS_DOWN
        assert outcome == expected, evaluators[0].explain()


def test_isolated_atoms_at_the_start_hide_nothing(every_optimization):
    evaluators = twins(ZOO["rescale above a threshold"][0])
    atom = molecules([1, 1])
    for evaluator in evaluators:
        evaluator.loader.insert(0, atom)
    same(*evaluators)
    assert used(evaluators[0]) == WHOLE


@pytest.mark.parametrize("only_for_large", [False, True])
def test_a_dict_in_the_batch(every_optimization, only_for_large):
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
    evaluator = AtomisticEvaluator(model, [molecules([30])])
    evaluator()
    assert len(calls) == 1 and "too short" in evaluator.explain()


def test_float64_is_fused_too(every_optimization):
    evaluators = twins(ZOO["well-behaved"][0])
    for evaluator in evaluators:
        evaluator.model.double()
        evaluator.loader = [batch | {"pos": batch["pos"].double()} for batch in evaluator.loader]
    assert evaluators[0]() == pytest.approx(evaluators[1](), rel=1e-12)
    assert used(evaluators[0]) == FUSED


def test_a_large_offset_hides_no_coupling(every_optimization):
    evaluators = twins(lambda m, e, b: e - 2000 + 0.01 * len(b["n_atoms"]), targets=["energy"])
    evaluators[0]()
    assert scope(evaluators[0]) == "CALL" and "regrouping" not in used(evaluators[0])


@pytest.mark.parametrize("odd", ["larger", "single atoms", "extra field", "ambiguous field"])
def test_later_batches_unlike_the_first(every_optimization, monkeypatch, odd):
    monkeypatch.setattr("fuseval.runtime.plan.READ_AHEAD_BYTES", 10_000)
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
    whole = odd == "ambiguous field"
    assert used(evaluators[0]) == FUSED
    assert ("how 'marks' of the batch divides" in evaluators[0].explain()) == whole


def reversed_edges(m, e, b):
    """Relies on the second half of the edges being the first half reversed."""
    source = b["edge_index"][0]
    return e.index_add(0, source, e[source.roll(len(source) // 2)] * b["edge_attr"])


@pytest.mark.parametrize("order", ["shuffled", "mirrored", "mirrored, and the model knows"])
def test_edges_in_any_order(every_optimization, order):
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
    assert ("regrouping" in used(evaluators[0])) != knows, evaluators[0].explain()


def test_batches_that_each_need_a_trace_are_not_all_traced(every_optimization, monkeypatch, counted):
    monkeypatch.setattr("fuseval.runtime.routes.CALLS_PER_TRACE", CALLS_PER_TRACE)
    evaluators = twins(lambda m, e, b: e + e.new_ones(len(e) ** 3 // 7).mean())
    same(*evaluators)
    looks = counted(Planner, "look")
    same(*evaluators)
    assert not looks and "needs a trace of its own" in evaluators[0].explain()


def test_a_call_of_very_many_ops_is_not_traced(every_optimization, monkeypatch):
    monkeypatch.setattr("fuseval.compiler.tracing.recorder._MOST_STEPS", 300)
    evaluators = twins(lambda m, e, b: sum(e.sin() / 200 for _ in range(200)))
    same(*evaluators)
    assert "over 300 ops" in evaluators[0].explain()
