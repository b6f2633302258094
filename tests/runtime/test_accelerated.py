"""Inside `accelerated`, anyone's loop gives what it gives outside."""

import copy
import dataclasses
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from toys import Net, Springs, molecules

from fuseval import accelerated
from fuseval.compiler import CompiledCall, Variant
from fuseval.compiler.program import Program
from fuseval.compiler.tracing.recorder import traced
from fuseval.runtime.explanation import Scope

pytestmark = pytest.mark.usefixtures("every_optimization")


def arguments(rows=6):
    return torch.randn(rows, 1, 8), torch.randn(rows, 1, 8), torch.rand(rows)


def close(got, expected):
    torch.testing.assert_close(got, expected, rtol=2e-5, atol=2e-6)


def compiled_modules(block):
    return block.explain().sections[0].modules


def test_any_number_of_rows_with_one_program(counted):
    model, built = Net(), counted(Variant, "_analysed")
    twin = copy.deepcopy(model)
    with torch.no_grad(), accelerated(model) as block:
        for rows in (6, 6, 17, 2, 300):
            inputs = arguments(rows)
            close(model(*inputs), twin(*inputs))
    assert len(built) == 1 and compiled_modules(block) == ["Net"] and "kernels" in block.explain().optimizations


def fused_step(model):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.Adam(model.parameters(), 0.05, fused=True).step()


CHANGES = {
    "fused optimizer": fused_step,
    "through data": lambda m: m.out.weight.data.mul_(2),
    "new data": lambda m: setattr(m.lift.weight, "data", m.lift.weight.data + 1),
    "load_state_dict": lambda m: m.load_state_dict({name: -value for name, value in m.state_dict().items()}),
    "assigned": lambda m: m.load_state_dict({name: -value for name, value in m.state_dict().items()}, assign=True),
    "parameter": lambda m: setattr(m.out, "bias", nn.Parameter(torch.ones(8))),
    "submodule": lambda m: m.time.__setitem__(1, nn.Tanh()),
    "attribute": lambda m: setattr(m.time[1], "negative_slope", 0.7),
    "hook": lambda m: m.lift.register_forward_hook(lambda module, inputs, out: out.clamp(max=0.1)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_inside_the_block(change):
    model, inputs = Net(), arguments()
    model.time[1] = nn.LeakyReLU()
    twin = copy.deepcopy(model)
    with torch.no_grad(), accelerated(model) as block:
        before = model(*inputs)
        for each in (model, twin):
            CHANGES[change](each)
        close(model(*inputs), twin(*inputs))
        assert not torch.allclose(before, twin(*inputs)) and block.calls[0].compiled_calls == 2


def test_the_model_is_as_it_was_and_copies_are_their_own():
    model, inputs = Net(), arguments()
    before = [dict(vars(module)) for module in model.modules()]
    with pytest.raises(ZeroDivisionError), torch.no_grad(), accelerated(model):
        expected = model(*inputs)
        twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
        model.out.bias += 1
        close([twin(*inputs) for twin in twins], [expected] * 2)
        raise ZeroDivisionError
    assert [vars(module) for module in model.modules()] == before
    reference = weakref.ref(model)
    del model, before
    gc.collect()
    assert reference() is None


def test_results_are_the_callers_own():
    class Shortcuts(Net):
        def forward(self, x, condition, t):
            v = super().forward(x, condition, t)
            return x.clone(), v, v.clone(), self.out.bias * 2, v.permute(2, 1, 0).contiguous()

    model, inputs = Shortcuts(), arguments()
    expected = model(*inputs)
    with torch.no_grad(), accelerated(model) as block:
        for _ in range(2):
            got = model(*inputs)
            close(got, expected)
            for value in got:
                value.view(-1).add_(1)
            close(got, tuple(value + 1 for value in expected))
    assert compiled_modules(block) == ["Shortcuts"]


@dataclasses.dataclass
class Box:
    values: dict
    scale: float = 2.0


def test_nests_of_objects_that_the_module_adds_to():
    class Adds(Net):
        def forward(self, boxes, *, t):
            first, second = boxes
            first.values["v"] = super().forward(first.values["x"], second.values.pop("x"), t) * second.scale
            return {"box": first, "new": Box({"square": first.values["v"] ** 2})}

    model, (x, condition, t) = Adds(), arguments()
    expected = 2 * Net.forward(model, x, condition, t)
    with torch.no_grad(), accelerated(model) as block:
        for _ in range(2):
            boxes = [Box({"x": x}), Box({"x": condition})]
            out = model(boxes, t=t)
            assert out["box"] is boxes[0] and boxes[0].values["x"] is x and boxes[1].values == {}
            close((boxes[0].values["v"], out["new"].values["square"]), (expected, expected**2))
    assert compiled_modules(block) == ["Adds"]


class Energy(Springs):
    def forward(self, pos, numbers, edges):
        h = self.embed(numbers)
        messages = h[edges[0]] * self.filter((pos[edges[0]] - pos[edges[1]]).norm(dim=1, keepdim=True))
        return self.out(h.index_add(0, edges[1], messages).tanh())


def test_dynamics_keep_the_forces_compiled():
    model, batches = Energy(), [molecules([size]) for size in (9, 9, 12, 7, 30)]
    twin, plain_calls = copy.deepcopy(model), []

    def forces(model, batch, **options):
        pos = batch["pos"].clone().requires_grad_()
        return torch.autograd.grad(model(pos, batch["atomic_numbers"], batch["edge_index"]).sum(), pos, **options)

    model.out.forward = lambda h: (not traced(h) and plain_calls.append(1)) or nn.Linear.forward(model.out, h)
    with accelerated(model) as block:
        for number, batch in enumerate(batches):
            close(forces(model, batch, create_graph=number % 2 == 0), forces(twin, batch))
    assert not plain_calls and "row_fusion" in block.explain().optimizations


class Layer(nn.Module):
    """Messages along edges, with the number of atoms as an argument."""

    def __init__(self):
        super().__init__()
        self.message = nn.Sequential(nn.Linear(40, 16), nn.SiLU(), nn.Linear(16, 8))

    def forward(self, h, e, edges, count):
        messages = self.message(torch.cat([h[edges[0]], e], 1))
        return h.new_zeros(count, 8).index_add(0, edges[1], messages), messages.exp()


def graph(atoms):
    h = torch.randn(atoms, 32, requires_grad=True)
    return h, torch.randn(3 * atoms + 1, 8, requires_grad=True), torch.randint(atoms, (2, 3 * atoms + 1)), atoms


def test_a_backward_pass_goes_on_where_the_forward_pass_stopped(counted):
    def gradients(model, h, e, edges, count):
        inputs = h * 1, e * 1
        first = model(*inputs, edges, count)
        second = model(h.sin(), first[1] * 1, edges, count)
        energy = (first[0] * second[0]).sum() + second[1].sum()
        if model is layer:  # the caller's tensors are its own
            for tensor in (*inputs, first[1]):
                tensor.detach().zero_()
        return [torch.autograd.grad(energy * factor, [h, e], retain_graph=True) for factor in (1, -2)]

    layer = Layer()
    twin = copy.deepcopy(layer)
    with accelerated(layer) as block:
        gradients(layer, *graph(300))
        built = counted(Variant, "_analysed")
        started = counted(Program, "until_the_pause")
        for atoms in (310, 400):
            inputs = graph(atoms)
            torch.testing.assert_close(gradients(layer, *inputs), gradients(twin, *inputs), rtol=1e-4, atol=1e-4)
    assert compiled_modules(block) == ["Layer"] and len(started) == 4 and not built


def test_a_backward_pass_that_asks_for_something_else():
    layer = Layer()
    twin = copy.deepcopy(layer)
    with accelerated(layer):
        for output, wanted in [(0, 0), (0, 0), (1, 0), (1, 1), (0, 1), (0, 0)]:
            inputs = graph(300)
            close(*(torch.autograd.grad(m(*inputs)[output].square().sum(), inputs[wanted]) for m in (layer, twin)))


@pytest.mark.parametrize("order", [1, 2, 3])
def test_training_through_a_module_that_is_used_twice(order):
    def gradients(model):
        x, condition, t = inputs
        x = x.clone().requires_grad_()
        loss = model(model(x, condition, t), condition, t).square().sum()
        for _ in range(order - 1):
            loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
        loss.backward()
        return [x.grad, *(parameter.grad for parameter in model.parameters())]

    model, inputs = Net().double(), [value.double() for value in arguments()]
    expected = gradients(copy.deepcopy(model))
    with accelerated(model) as block:
        close(gradients(model), expected)
    assert compiled_modules(block) == ["Net"]


def test_a_backward_pass_sees_the_attributes_of_its_forward_pass():
    model, (x, condition, t) = Net(), arguments()
    model.time[1] = nn.LeakyReLU(0.5)
    (expected,) = torch.autograd.grad(model(x, condition, t.requires_grad_()).sum(), t)
    with accelerated(model):
        out = model(x, condition, t)
    model.time[1].negative_slope = 0.0
    close(torch.autograd.grad(out.sum(), t)[0], expected)
    assert model.time[1].negative_slope == 0


def test_a_gradient_that_runs_through_the_callers_code():
    class Forces(Net):
        def forward(self, energy, x, t):
            (gradient,) = torch.autograd.grad(energy.sum(), x, allow_unused=True)
            return super().forward(x, torch.zeros_like(x) if gradient is None else gradient, t)

    model, (x, _, t) = Forces(), arguments()
    expected = model(x.requires_grad_().sin(), x, t)
    with accelerated(model):
        close(model(x.sin(), x, t), expected)


class Sampler(nn.Module):
    """Its own Python can't be compiled, for the reason that `quirk` gives."""

    def __init__(self, quirk):
        super().__init__()
        self.net, self.quirk, self.last = Net(), quirk, torch.zeros(1)

    def forward(self, x, condition, t):
        return self.quirk(self, self.net(x, condition, t))


def stores(m, v):
    m.last = v * 2
    return v


@pytest.mark.parametrize(
    ("quirk", "cause"),
    [
        (lambda m, v: v + torch.randn_like(v), "aten.randn_like"),
        (lambda m, v: v * v.flatten().tolist()[0], "(tolist)"),
        (lambda m, v: v * m.last.add_(1), "aten.add_"),
        (stores, "Sampler.last"),
    ],
)
def test_the_modules_inside_are_compiled_and_the_cause_is_named(quirk, cause):
    model, inputs = Sampler(quirk), arguments()
    twin = copy.deepcopy(model)
    with torch.no_grad(), accelerated(model) as block:
        results = [(torch.manual_seed(0), [each(*inputs) for _ in range(3)], each.last)[1:] for each in (model, twin)]
    close(*results)
    (section,) = block.explain().sections
    assert section.scope is Scope.MODULES and section.modules == ["net"] and cause in section.not_compiled["Sampler"]
    assert quirk is stores or "test_accelerated.py:" in section.not_compiled["Sampler"]


@torch.library.custom_op("fuseval_tests::positives", mutates_args=())
def positives(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy()[x.numpy() > 0])


def test_a_custom_operator_whose_size_depends_on_values():
    model = Sampler(lambda m, v: v * positives(v).square().mean())
    with torch.no_grad(), accelerated(model) as block:
        for _ in range(4):
            inputs = arguments()
            close(model(*inputs), Sampler.forward(copy.deepcopy(model), *inputs))
    assert compiled_modules(block) == ["Sampler"]


def test_a_number_that_changes_with_every_call_ends_the_tracing(counted):
    model, traces = Sampler(lambda m, v: v * m.gain), counted(CompiledCall, "_record")
    with torch.no_grad(), accelerated(model) as block:
        for model.gain in range(1, 30):
            inputs = arguments()
            close(model(*inputs), Net.forward(model.net, *inputs) * model.gain)
    assert len(traces) < 10 and "net" in compiled_modules(block)


@pytest.mark.parametrize("around", [torch.inference_mode, lambda: torch.autocast("cpu", torch.bfloat16)])
def test_the_callers_modes_apply(around):
    model, inputs = Net(), arguments()
    with around(), torch.no_grad():
        expected = model(*inputs)
        with accelerated(model) as block:
            got = model(*inputs)
    torch.testing.assert_close(got, expected, rtol=0.02, atol=0.02)
    assert compiled_modules(block) == ["Net"]


def test_transforms_see_the_model_as_written():
    model, (x, condition, t) = Net(), arguments()

    def jacobian():
        return torch.func.jacfwd(lambda x: model(x, condition, t))(x)

    expected = jacobian()
    with accelerated(model):
        close(jacobian(), expected)


def test_the_models_own_error_reaches_the_caller():
    model = Net()
    with accelerated(model), pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model(torch.zeros(4, 1, 9), *arguments(4)[1:])
    with pytest.raises(TypeError, match="expected a module"), accelerated(len):
        pass


def test_rows_shared_among_threads_give_the_same_result(monkeypatch):
    monkeypatch.setattr("fuseval.runtime.splitting.LEAST_SPLIT_BYTES", 0)
    model = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.GELU(), nn.Conv2d(8, 2, 1))
    x = torch.randn(7, 8, 9, 9)
    expected = model(x)
    with torch.no_grad(), accelerated(model):
        got = model(x)
    close(got, expected)
    assert got.is_contiguous()


def test_a_count_of_rows_is_verified_for_each_value():
    class Padding(Layer):
        def forward(self, h, e, edges, count):
            return super().forward(h, e, edges, count)[0] * (2 if count % 7 == 0 else 1)

    layer = Padding()
    twin = copy.deepcopy(layer)
    with torch.no_grad(), accelerated(layer):
        for atoms in (300, 302, 310, 301, 308):
            inputs = graph(atoms)
            close(layer(*inputs), twin(*inputs))


def test_a_weight_that_only_the_backward_pass_reads():
    class Reversal(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, alpha):
            ctx.alpha = alpha[0]
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * -ctx.alpha, None

    class Reversed(Net):
        def forward(self, x, condition, t):
            return super().forward(Reversal.apply(x, [self.alpha]), condition, t)

    model = Reversed()
    model.register_buffer("alpha", torch.ones(()))
    twin = copy.deepcopy(model)
    x, condition, t = arguments()
    x.requires_grad_()
    with accelerated(model):
        for alpha in (1, 0.5, 0.5, 0.25):
            close(*(torch.autograd.grad(m(x, condition, t).sum(), x) for m in (model, twin) if m.alpha.fill_(alpha)))


def test_a_backward_pass_frees_what_its_program_kept(monkeypatch):
    kept = []
    start = Program.until_the_pause
    monkeypatch.setattr(Program, "until_the_pause", lambda *args: kept.append(start(*args)) or kept[-1])
    layer = Layer()
    losses = []
    with accelerated(layer):
        for _ in range(3):
            inputs = graph(300)
            losses.append(layer(*inputs)[0].sum())
            torch.autograd.grad(losses[-1], inputs[0])
        references = [weakref.ref(paused.resume) for paused in kept]
        kept.clear()
        assert len(references) == 3 and not any(reference() for reference in references)


def test_a_gradient_of_zeros_that_has_no_memory():
    layer = Layer()
    inputs = graph(300)
    with accelerated(layer):
        for _ in range(2):
            assert not torch.autograd.grad(layer(*inputs)[0].sgn().sum(), inputs[0])[0].any()


def test_an_error_that_the_module_catches_is_a_branch():
    class Whitening(nn.Module):
        def forward(self, x):
            covariance = x.mT @ x
            try:
                factor = torch.linalg.cholesky(covariance)
            except torch.linalg.LinAlgError:
                factor = torch.linalg.cholesky(covariance + torch.eye(4))
            return (x @ factor).tanh() * 2

    model = Whitening()
    with torch.no_grad(), accelerated(model):
        for x in (torch.zeros(6, 9, 4), torch.randn(6, 9, 4), torch.randn(6, 9, 4), torch.zeros(6, 9, 4)):
            close(model(x), Whitening()(x))


@pytest.mark.parametrize("mixes", [False, True])
def test_a_backward_pass_is_shared_among_threads_too(monkeypatch, counted, mixes):
    class Tokens(nn.Sequential):
        def forward(self, x, scale):
            y = super().forward(x * scale) - (x.mean(0) if mixes else 0)
            return y.flatten(0, 1), y.sum(1).cos(), y.exp()

    def gradients(model):
        flat, pooled, _ = model(x, scale)
        return torch.autograd.grad(flat.sin().cumsum(0).sum() + pooled.cumsum(0).square().sum(), [x, scale])

    monkeypatch.setattr("fuseval.runtime.splitting.LEAST_SPLIT_BYTES", 0)
    monkeypatch.setattr("fuseval.runtime.plan.LAYER_BYTES", 1000)
    model = Tokens(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
    x = torch.randn(13, 5, 8, requires_grad=True)
    scale = torch.randn(13, 1, 1, requires_grad=True)
    expected = gradients(model)
    parts = counted(Program, "until_the_pause")
    with accelerated(model):
        torch.testing.assert_close(gradients(model), expected, rtol=1e-4, atol=1e-3)
    assert len(parts) == 1 if mixes else len(parts) > 2
