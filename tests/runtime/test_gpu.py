"""What only a real GPU can show. Parity and the cases run on it through the `device` fixture."""

import warnings

import pytest
import torch
from torch.utils.data import DataLoader
from toys import Net, Springs, fields, molecules, used

from fuseval import AtomisticEvaluator, FlowEvaluator, VelocityField, collect_predictions, score_fields

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:fuseval's .* kernel failed")]


def flow(batches=6, device="cuda", call=None, **options):
    torch.manual_seed(0)
    options |= {"n_steps": 5, "ensemble_size": 2, "metrics": ["rel_l2", "crps"], "normalizer": (1.0, 2.0)}
    return FlowEvaluator(VelocityField(Net(), call).to(device), DataLoader(fields(4 * batches - 1), 4), **options)


def potential(batches=6, device="cuda", **options):
    torch.manual_seed(0)
    model, loader = Springs().to(device), [molecules([3, 5, 2 + number % 2]) for number in range(batches)]
    return AtomisticEvaluator(model, loader, atomic_energies={"H": -1, "C": -2, "O": -3}, **options)


def model_of(evaluator):
    return evaluator.objective if isinstance(evaluator, FlowEvaluator) else evaluator.model


def syncs(call):
    call()
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            call()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return sum("synchroniz" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("make", [flow, potential])
@pytest.mark.parametrize("tune", [False, True])
def test_the_host_waits_no_more_often_for_more_batches(monkeypatch, make, tune):
    few, many = (syncs(make(batches, tune=tune)) for batches in (8, 40))
    assert (few, many) == (1, 1) if not tune else many <= max(few, 25)
    assert make(tune=tune)() == pytest.approx(make(device="cpu", tune=False)(), rel=1e-3)


def test_collecting_copies_out_once():
    evaluator = potential(20)
    assert (
        syncs(lambda: collect_predictions(evaluator.model, evaluator.loader, "cuda", ["energy", "forces"], tune=False))
        == 1
    )


def test_a_side_stream():
    expected = flow()(), potential()()
    with torch.cuda.stream(torch.cuda.Stream()):
        target = torch.zeros(4, 1, 512, 512, device="cuda")
        torch.cuda._sleep(200_000_000)  # work on any other stream would now read zeros
        target += 2
        assert score_fields(target + 1, target, ["rel_l2"]) == {"rel_l2": pytest.approx(0.5)}
        assert flow()() == pytest.approx(expected[0], rel=1e-5) and potential()() == pytest.approx(
            expected[1], rel=1e-5
        )


@pytest.mark.parametrize("make", [flow, potential])
def test_graphs_follow_new_weights(every_optimization, make):
    options = {"graphs": True} | ({"cache": True} if make is potential else {})
    graphed, plain = make(**options), make(tune=False)
    for assign in (False, True, False):
        assert graphed() == pytest.approx(plain(), rel=1e-4) and "graphs" in used(graphed), graphed.explain()
        for model in map(model_of, (graphed, plain)):
            model.load_state_dict({name: 1.2 * value for name, value in model.state_dict().items()}, assign=assign)


@pytest.mark.parametrize("capturable", [True, False])
def test_training_goes_on_unharmed(every_optimization, capturable):
    def train(validate):
        evaluator = flow(graphs=True, call=None if capturable else lambda m, x, c, t: m(x, c, t) * x.max().item())
        model = evaluator.objective.model
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(3):
            x = torch.randn(4, 1, 8, device="cuda")
            optimizer.zero_grad()
            model(x, x, x[:, 0, 0]).square().mean().backward()
            optimizer.step()
            if validate:
                evaluator()
                assert ("graphs" in used(evaluator)) == capturable
        return model.state_dict()

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)
