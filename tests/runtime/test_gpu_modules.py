"""`accelerated`, and samplers of the user's own, on an accelerator."""

import copy

import pytest
import torch
from runtime.test_gpu import no_timings, syncs  # noqa: F401
from torch import nn
from toys import Net, Springs, fields, molecules, used

from fuseval import FlowEvaluator, accelerated

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:fuseval's .* kernel failed")]
CALLS = 6  # enough for a capture


class Deep(Net):
    def __init__(self):
        super().__init__()
        self.gain = 1.0
        self.mix = nn.Parameter(torch.randn(8, 8) / 3)

    def forward(self, x, condition, t, factor=1.0):
        x, condition, t = (value.to(self.mix.device) for value in (x, condition, t))
        for _ in range(3):
            x = factor * x @ self.mix + self.gain * super().forward(x, condition, t)
        return x


def arguments(device, rows=6):
    return [value.to(device) for value in (torch.randn(rows, 1, 8), torch.randn(rows, 1, 8), torch.rand(rows))]


def twins(device):
    model = Deep().to(device)
    return model, copy.deepcopy(model)


def agree(model, twin, device, rows=6):
    inputs = [arguments(device, rows) for _ in range(CALLS)]
    got = [model(*one) for one in inputs]  # each has to outlast the later calls
    torch.testing.assert_close(got, [twin(*one) for one in inputs], rtol=2e-5, atol=2e-5)


def unseen_step(model):
    for parameter in model.parameters():
        parameter.data[..., -1] += 0.1


def new_parameters(model):
    model.load_state_dict({name: 1.2 * value for name, value in model.state_dict().items()}, assign=True)


def transposed(model):
    model.mix.data = model.mix.data.T


@pytest.mark.parametrize("change", [unseen_step, transposed, new_parameters, lambda model: setattr(model, "gain", 0.5)])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_calls_are_replayed_and_follow_changes(gpu, change, mode):
    model, twin = twins(gpu)
    with accelerated(model, graphs=True) as block:
        for rows in (6, 6, 9):
            with mode():
                agree(model, twin, gpu, rows)
            assert "graphs" in block.explain().optimizations, block.explain()
            change(model)
            change(twin)


@torch.no_grad()
def test_inputs_on_the_host_meet_the_present_weights(gpu):
    model, twin = twins(gpu)
    with accelerated(model):
        for _ in range(2):
            agree(model, twin, "cpu")
            for parameter in (*model.parameters(), *twin.parameters()):
                parameter.data += 0.1


@torch.no_grad()
def test_calls_whose_arguments_hash_alike_keep_their_graphs_apart(gpu):
    model, twin = twins(gpu)
    inputs = arguments(gpu)
    with accelerated(model, graphs=True):
        for factor in [-1.0] * CALLS + [-2.0] * CALLS + [-1.0]:
            torch.testing.assert_close(model(*inputs, factor), twin(*inputs, factor), rtol=2e-5, atol=2e-5)


@torch.no_grad()
def test_the_host_does_not_wait(gpu):
    model = Deep().to(gpu)
    inputs = arguments(gpu)
    with accelerated(model, graphs=True):
        assert syncs(lambda: [model(*inputs) for _ in range(CALLS)], gpu) == 0


@torch.no_grad()
def test_a_time_on_the_host_is_not_frozen(gpu):
    model, twin = twins(gpu)
    x, condition, _ = arguments(gpu)
    with accelerated(model, graphs=True):
        for time in torch.rand(CALLS):
            torch.testing.assert_close(model(x, condition, time), twin(x, condition, time), rtol=2e-5, atol=2e-5)


def test_gradients(gpu):
    results = []
    model, twin = twins(gpu)
    x, *others = arguments(gpu)
    with accelerated(model, graphs=True):
        for own in [model] * CALLS + [twin]:
            loss = own(x.requires_grad_(), *others).square().sum()
            results.append(torch.autograd.grad(loss, [x, own.out.weight]))
    torch.testing.assert_close(results[-2], results[-1], rtol=1e-4, atol=1e-4)


def test_forces_in_a_loop(gpu):
    model = Springs().to(gpu)
    twin = copy.deepcopy(model)
    with accelerated(model, graphs=True):
        for _ in range(CALLS):
            batch = {name: value.to(gpu) for name, value in molecules([3, 5]).items()}
            torch.testing.assert_close(model(batch), twin(batch), rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_the_callers_own_graph(gpu):
    if gpu.type != "cuda":
        pytest.skip("needs torch.cuda.graph")
    model, twin = twins(gpu)
    inputs = arguments(gpu)
    graph = torch.cuda.CUDAGraph()
    with accelerated(model, graphs=True):
        with torch.inference_mode():
            agree(model, twin, gpu)
        with torch.cuda.graph(graph):
            output = model(*inputs)
    inputs[0] += 1
    graph.replay()
    torch.testing.assert_close(output, twin(*inputs))


class Sampler(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = Deep()

    def sample(self, condition, n_steps, solver, x_init):
        x = x_init.view(condition.shape)
        for step in range(n_steps):
            x = x + self.model(x, condition, x.new_full([len(x)], step / n_steps)) / n_steps
        return x


@pytest.mark.parametrize("graphs", [True, False])
def test_a_sampler_of_the_users_own(gpu, graphs):
    sampler = Sampler()
    loader = torch.utils.data.DataLoader(fields(8), 4)
    expected = FlowEvaluator(sampler, loader, n_steps=CALLS, tune=False)()
    evaluator = FlowEvaluator(sampler.to(gpu), loader, n_steps=CALLS, graphs=graphs)
    for _ in range(2):
        assert evaluator() == pytest.approx(expected, rel=1e-4)
        assert ("graphs" in used(evaluator)) == graphs, evaluator.explain()
