"""The layer kernels, as the compiler puts them into a trace, against torch in float64."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from toys import compiled

from fuseval.ops.dispatch import cpu_kernels
from fuseval.ops.nn import copies, spectra

sizes = st.integers(1, 70)


def check(function, x, *weights, ops=None, tolerance=1e-6):
    """Record `function` on other values, replay it on `x`, and see that it came to the kernels `ops` alone."""
    with torch.no_grad():
        call, names = compiled(
            lambda x: {"y": function(x, *weights)}, [torch.rand_like(x)], kernels=True, winograd=True
        )
        got, plain = call([x])["y"], function(x, *weights)
        expected = function(*(v if v is None else v.double() for v in (x, *weights)))
    assert got.shape == expected.shape and got.dtype == plain.dtype
    allowed = tolerance * expected.norm().clamp(min=expected.numel() ** 0.5) + 2 * (plain - expected).norm()
    assert (got - expected).norm() <= allowed
    assert ops is None or names == ops
    return names


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-7), (torch.float64, 1e-15)])
@given(st.integers(1, 200), sizes, st.integers(1, 150), st.booleans(), st.booleans())
def test_linear(dtype, tolerance, rows, depth, columns, biased, by_rows):
    x, weight, bias = (torch.randn(shape, dtype=dtype) for shape in [(rows, depth), (columns, depth), (columns,)])
    weight = weight.T.contiguous().T if by_rows else weight
    check(F.linear, x, weight, bias if biased else None, ops=["linear"], tolerance=tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-7), (torch.float64, 1e-15)])
@given(st.integers(1, 3), st.integers(1, 40), sizes, st.integers(1, 150), st.permutations(range(3)), st.booleans())
def test_batched_products(dtype, tolerance, samples, rows, depth, columns, order, shared):
    a, b = torch.randn(samples, rows, depth, dtype=dtype), torch.randn(samples, depth, columns, dtype=dtype)
    b = b.permute(order).contiguous().movedim((0, 1, 2), order)
    b = b[:1].expand_as(b) if shared else b
    check(torch.bmm, a, b, ops=["bmm"], tolerance=tolerance)
    check(lambda a, b: a.mT.contiguous().mT @ b, a, b, tolerance=tolerance)
    check(lambda a, b: (a[:, ::2] @ b).tanh() + 1, a, b, tolerance=5 * tolerance)


@given(st.integers(2, 3), st.integers(2, 3), st.integers(8, 300), sizes, st.integers(8, 70))
def test_products_with_two_batch_axes_copy_nothing(samples, heads, rows, depth, columns):
    b = torch.randn(samples, depth, heads, columns).transpose(1, 2)
    names = check(lambda a, b: a.permute(0, 2, 3, 1) @ b, torch.randn(samples, depth, heads, rows), b)
    assert names[-1] == "bmm" and (depth == 1 or "reshape" not in names)


@given(st.integers(1, 4), st.integers(8, 30), sizes, st.integers(8, 40))
def test_complex_products(modes, rows, depth, columns):
    def product(a, b):
        return torch.view_as_real(torch.view_as_complex(a).mT @ torch.view_as_complex(b).conj())

    assert "contiguous" in check(product, torch.randn(modes, depth, rows, 2), torch.randn(modes, depth, columns, 2))


@pytest.mark.skipif(not cpu_kernels().multiplies_bfloat16(), reason="the processor has no bfloat16 dot product")
@given(st.integers(1, 130), st.integers(32, 99), sizes)
def test_a_linear_layer_in_bfloat16_rounds_its_factors_and_nothing_else(rows, depth, columns):
    x, weight, bias = torch.randn(rows, depth), torch.randn(columns, depth), torch.randn(columns)
    call, _ = compiled(lambda x: {"y": F.linear(x, weight, bias)}, [x], kernels=True, bfloat16=True)
    expected = F.linear(x.bfloat16().double(), weight.bfloat16().double(), bias.double())
    torch.testing.assert_close(call([x])["y"], expected.float(), rtol=1e-5, atol=3e-5)


def filters(*shape):
    return torch.randn(shape) / torch.Size(shape[1:]).numel() ** 0.5


@pytest.mark.parametrize("size", [(3,), (5,), (7,), (3, 3), (5, 5), (7, 7), (1, 5), (4,), (3, 1), (2, 3), (3, 3, 3)])
@given(st.integers(1, 3), sizes, sizes, st.data())
def test_convolution(size, samples, inputs, outputs, data):
    def each(*choices):
        return [data.draw(st.sampled_from(choices)) for _ in size]

    stride, padding, dilation = each(1, 1, 1, 2, 3), each(0, 1, 2, 4), each(1, 1, 2, 3)
    grid = [gap * (taps - 1) + more for gap, taps, more in zip(dilation, size, each(1, 2, 7, 8, 13), strict=True)]
    convolve = getattr(F, f"conv{len(size)}d")
    check(
        lambda x, *weights: convolve(x, *weights, stride, padding, dilation),
        *(torch.randn(samples, inputs, *grid), filters(outputs, inputs, *size), torch.randn(outputs)),
        ops=None if inputs <= 4 or outputs == 1 else ["convolution"],
        tolerance=1e-5,
    )


@pytest.mark.parametrize("size", [(4,), (3, 3), (7, 7), (1, 2), (3, 2, 3)])
@given(st.integers(2, 40), st.sampled_from(["constant", "circular"]), st.data())
def test_depthwise_convolution(size, channels, mode, data):
    def each(*choices):
        return [data.draw(st.sampled_from(choices)) for _ in size]

    stride, padding, dilation = each(1, 1, 2, 3), each(0, 1, 3), each(1, 1, 2)
    grid = [gap * (taps - 1) + more for gap, taps, more in zip(dilation, size, each(1, 8, 19), strict=True)]

    def layer(x, *weights):
        convolve = getattr(F, f"conv{len(size)}d")
        return convolve(F.pad(x, [1, 0] * len(size), mode), *weights, stride, padding, dilation, channels).relu()

    arguments = torch.randn(2, channels, *grid), filters(channels, 1, *size), torch.randn(channels)
    check(layer, *arguments, ops=["depthwise"])


def test_a_convolution_to_one_channel():
    arguments = torch.randn(2, 20, 9, 11), filters(1, 20, 5, 5), torch.randn(1)
    check(lambda *a: F.conv2d(*a, padding=2).tanh(), *arguments, ops=["depthwise", "linear"])


def test_a_spectrum_that_is_a_sum_of_padded_corners():
    def layer(x):
        spectrum = torch.fft.rfft2(x)
        return torch.fft.irfft2(
            F.pad(spectrum[..., :3, :2], (0, 7, 0, 13)) + F.pad(spectrum[..., -3:, :2], (0, 7, 13, 0))
        )

    assert check(layer, torch.randn(2, 9, 16, 16))[-1] == "_from_few_modes"


@pytest.mark.parametrize(("groups", "kernel"), [(2, True), (4, True), (8, False)])
def test_grouped_convolution(groups, kernel):
    def layer(x, weight):
        return F.conv2d(x, weight, padding=1, groups=groups).relu()

    names = check(layer, torch.randn(2, 8 * groups, 6, 7), filters(3 * groups, 8, 3, 3), tolerance=1e-5)
    assert (names == ["convolution"]) == kernel


@pytest.mark.parametrize(
    ("mode", "axes", "antialias"),
    [("linear", 1, False), ("trilinear", 3, False), *product(["bilinear", "bicubic"], [2], [False, True])],
)
@given(st.lists(st.integers(4, 12), min_size=3, max_size=3), st.sampled_from([0.5, 0.8, 1.7, 2]), st.booleans())
def test_interpolation(mode, axes, antialias, grid, factor, corners):
    options = {"mode": mode, "align_corners": corners, "antialias": antialias}
    x = torch.randn(2, 3, *grid[:axes])
    check(lambda x: F.interpolate(x, scale_factor=factor, **options), x, ops=["_interpolated"])
    x = torch.randn(2, *grid[:axes], 3)
    check(lambda x: F.interpolate(x.movedim(-1, 1), grid[::-1][:axes], **options) + 1, x)


@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize("mode", ["constant", "circular", "reflect", "replicate"])
@given(st.lists(st.integers(0, 3), min_size=6, max_size=6), st.integers(1, 3), st.integers(0, 1))
def test_padding_and_upsampling_join_the_convolution(axes, mode, widths, factor, padding):
    def layer(x, weight):
        x = F.pad(x if factor == 1 else F.interpolate(x, scale_factor=factor), widths[: 2 * axes], mode)
        return getattr(F, f"conv{axes}d")(x, weight, padding=padding)

    check(layer, torch.randn(2, 5, *[6, 4, 9][:axes]), filters(7, 5, *[3] * axes), ops=["convolution"], tolerance=1e-5)


@pytest.mark.parametrize("arguments", [((1, 1), "constant", 2.0), ((0, 0, 1, -1),), ((-1, 2),), ((1, 1, 0, 0, 1, 0),)])
def test_other_paddings(arguments):
    check(lambda x, w: F.conv1d(F.pad(x, *arguments), w), torch.randn(2, 5, 9), filters(7, 5, 3), tolerance=1e-5)


@pytest.mark.parametrize("size", [(2,), (2, 3), (2, 2, 2)])
@pytest.mark.parametrize("options", [{}, {"padding": 1}, {"output_padding": 1}, {"groups": 2}, {"stride": 1}])
def test_transposed_convolution(size, options):
    def layer(x, weight, bias):
        convolve = getattr(F, f"conv_transpose{len(size)}d")
        return convolve(x, weight, None if "groups" in options else bias, **{"stride": size} | options)

    inputs = torch.randn(2, 6, *[3, 4, 5][: len(size)]), filters(6, 5, *size), torch.randn(5)
    check(layer, *inputs, ops=None if options else ["_points", "linear", "_shuffled"])


@given(sizes, sizes, st.lists(st.integers(1, 20), min_size=1, max_size=3), st.booleans())
def test_a_pointwise_convolution_stays_channels_first_beside_an_fft(inputs, outputs, grid, biased):
    convolve, bias = getattr(F, f"conv{len(grid)}d"), torch.randn(outputs) if biased else None
    arguments = torch.randn(2, inputs, *grid), filters(outputs, inputs, *[1] * len(grid)), bias
    check(lambda *a: F.gelu(convolve(*a)), *arguments, ops=["mix_planes"])
    check(lambda *a: F.group_norm(convolve(*a), 1), *arguments, ops=["_points", "linear", "group_norm"], tolerance=1e-4)
    check(lambda *a: torch.fft.rfft(F.gelu(convolve(*a))), *arguments, ops=["mix_planes", "_fft_r2c"])


@pytest.mark.parametrize("offset", [0, 1.9, 100, 1e4])
@given(st.integers(1, 9), st.integers(1, 9), st.lists(st.integers(2, 12), min_size=1, max_size=3), st.booleans())
def test_norms(offset, groups, members, grid, affine):
    x = torch.randn(3, groups * members, *grid) + offset
    weights = torch.randn(2, x.shape[1]) if affine else [None] * 2
    options = {"tolerance": 1e-6 + 2e-7 * offset}
    check(lambda x, *w: F.group_norm(x, groups, *w), x, *weights, ops=["group_norm"], **options)
    check(lambda x, *w: F.instance_norm(x, None, None, *w), x, *weights, ops=["group_norm"], **options)
    check(lambda x, *w: F.layer_norm(x, x.shape[-1:], *w), x.movedim(1, -1), *weights, **options)
    check(lambda x: F.layer_norm(x, grid), x, ops=["layer_norm"], **options)


@given(st.integers(1, 3), st.integers(1, 4), st.integers(1, 120), st.integers(1, 120), sizes, st.booleans())
def test_attention(samples, heads, queries, keys, width, scaled):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, scale=0.7 if scaled else None)

    k, v = torch.randn(samples, keys, 2, heads, width).permute(2, 0, 3, 1, 4)
    check(attend, torch.randn(samples, heads, queries, width), k, v, ops=["attention"])


@given(st.integers(1, 80), st.integers(1, 220), st.tuples(*[st.booleans()] * 4), st.booleans())
def test_attention_with_a_bias_or_a_mask(queries, keys, varies, masks):
    bias = torch.randn([n if full else 1 for n, full in zip((2, 3, queries, keys), varies, strict=True)])

    def attend(q, k, bias):
        return F.scaled_dot_product_attention(q, k, k, bias > 0 if masks else bias)

    check(attend, torch.randn(2, 3, queries, 8), torch.randn(2, 3, keys, 8), bias, ops=["attention"])


@pytest.mark.parametrize(("options", "kernel"), [({"is_causal": True}, True), ({"scale": -1.0}, False)])
def test_other_attentions(options, kernel):
    names = check(lambda x: F.scaled_dot_product_attention(x, x, x, **options), torch.randn(2, 3, 5, 8))
    assert ("attention" in names) == kernel


@pytest.mark.parametrize("batch", [(3,), (2, 3), (2, 2, 3)])
@pytest.mark.parametrize(
    ("weights", "kernel"),
    [
        (lambda scores, bias: scores.softmax(-1), True),
        (lambda scores, bias: (scores / 3 + bias).softmax(-1), True),
        (lambda scores, bias: (0.2 * scores).softmax(-1), True),
        (lambda scores, bias: (scores + bias[0]).softmax(-1), True),
        (lambda scores, bias: (scores + bias + bias[1].T).softmax(-1), True),
        (lambda scores, bias: ((scores + bias) * 0.2).softmax(-1), False),
        (lambda scores, bias: (scores * -0.2).softmax(-1), False),
        (lambda scores, bias: scores.softmax(-2), False),
        (lambda scores, bias: scores.softmax(-1).mT, False),
        (lambda scores, bias: scores.reshape(-1, 3, 27).softmax(-1).view_as(scores), False),
    ],
)
def test_attention_that_is_written_out(batch, weights, kernel):
    def attend(x, bias):
        return weights(x @ x.flip(-1).mT, bias) @ x[..., :5]

    assert ("attention" in check(attend, torch.randn(*batch, 9, 12), torch.randn(3, 9, 9))) == kernel


def test_attention_in_shifted_windows_for_any_number_of_samples():
    position = torch.randn(3, 9, 9)
    mask = torch.randint(2, (4, 1, 9, 9)) * -100.0

    def attend(x):
        scores = (x @ x.mT + position).view(-1, 4, 3, 9, 9) + mask
        return {"y": scores.view(-1, 3, 9, 9).softmax(-1) @ x}

    call, names = compiled(
        lambda x: attend(x.flatten(0, 1)), *([torch.randn(n, 4, 3, 9, 8)] for n in (2, 3)), kernels=True
    )
    x = torch.randn(5, 4, 3, 9, 8)
    torch.testing.assert_close(call([x]), attend(x.flatten(0, 1)))
    assert "attention" in names and "add" not in names


@given(st.lists(st.sampled_from([0, 1, 2, 3, 8, 17, 33]), max_size=4), st.data())
def test_a_copy_between_any_layouts(shape, data):
    def view(memory, kinds):
        order = data.draw(st.permutations(range(len(shape))))
        values = (
            memory([2 * size + 1 for size in shape])
            .permute(order)
            .contiguous()
            .movedim(tuple(range(len(shape))), order)
        )
        spans = [data.draw(st.sampled_from(kinds(size))) for size in shape]
        return values, values[tuple(spans)].expand(shape)

    _, x = view(torch.randn, lambda size: [slice(size), slice(1, None, 2), slice(1)])
    whole, out = view(torch.zeros, lambda size: [slice(size), slice(1, None, 2)])
    copies.copy(out, x)
    assert torch.equal(out, x) and whole.count_nonzero() == x.count_nonzero()
    assert torch.equal(
        copies.contiguous(x.contiguous().movedim(0, -1) if shape else x), x.movedim(0, -1) if shape else x
    )


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_large_concatenations_and_reshapes(axis):
    def join(x):
        parts = [x[:1].expand_as(x), x.permute(0, 3, 1, 2), x.narrow(axis, 1, 3)]
        return torch.cat(parts, axis).transpose(0, 2).flatten(1)

    assert {"concatenated", "repacked"} <= set(check(join, torch.randn(5, 11, 11, 11), tolerance=0))


@pytest.mark.parametrize("offset", [0, 30])
@pytest.mark.parametrize("members", [1, 3])
def test_a_group_norm_that_is_written_out(offset, members):
    def block(x, weight, gain):
        y = F.conv2d(x, weight, padding=1) + offset
        groups = y.reshape(2, 8, members, 6, 7)
        variance = groups.var([2, 3, 4], keepdim=True)
        y = (groups - groups.mean([2, 3, 4], keepdim=True)) * (variance + 1e-5).rsqrt()
        return F.silu(y.reshape(2, -1, 6, 7) * gain)

    weights = filters(8 * members, 5, 3, 3), torch.randn(8 * members, 1, 1)
    names = check(block, torch.randn(2, 5, 6, 7), *weights, tolerance=1e-6 + 2e-7 * offset)
    assert names.count("moments") == 1 and names[-1] == "pointwise" and not {"sub", "silu"} & set(names)


@given(st.permutations(range(4)), st.sets(st.integers(0, 3), min_size=1, max_size=3), st.booleans())
def test_statistics_over_any_axes_in_any_layout(order, axes, keep):
    def statistics(x):
        x = x.permute(order)
        both = torch.var_mean(x, [*axes], keepdim=keep, correction=0)
        return torch.stack([x.sum([*axes], keep), x.mean([*axes], keep), x.var([*axes], keepdim=keep), *both])

    check(statistics, torch.randn(3, 9, 8, 2))


@pytest.mark.parametrize("axes", [(1, 2), (-3,), (1, 3), None])
@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("keep", [False, True])
def test_vector_norms(axes, order, keep):
    names = check(lambda x: torch.linalg.vector_norm(x, order, axes, keep), torch.randn(2, 3, 4, 5))
    assert ("sqrt" in names) == (order == 2 and axes in [(1, 2), (-3,)])


@pytest.mark.parametrize("axis", range(3))
def test_gathering_along_a_fixed_mesh(axis):
    neighbours = torch.tensor([-1, 0, 3, -4, 3])
    assert check(lambda x: x[(slice(None),) * axis + (neighbours,)], torch.randn(4, 5, 6))[-1] == "index_select"
    check(lambda x: x[:, neighbours, neighbours] + x[:, x[0, 0].argsort()[:1] % 5 - 5, 0], torch.randn(4, 5, 6))


@pytest.mark.parametrize("norm", ["backward", "ortho", "forward"])
@pytest.mark.parametrize("layout", ["corner", "corners", "shifted"])
@given(st.lists(st.integers(9, 24), min_size=1, max_size=3), st.integers(1, 3), st.integers(1, 13))
def test_a_spectral_convolution(norm, layout, grid, rows, columns):
    axes = tuple(range(-len(grid), 0))
    spans = {"corner": [slice(rows)], "corners": [slice(rows), slice(-rows, None)], "shifted": [slice(3, 3 + rows)]}

    def layer(x, weight):
        spectrum = torch.fft.rfftn(x, dim=axes, norm=norm)
        spectrum = torch.fft.fftshift(spectrum, axes[:-1]) if layout == "shifted" and axes[:-1] else spectrum
        kept = torch.zeros_like(spectrum)
        for span in spans[layout]:
            block = (..., *[span] * len(axes[:-1]), slice(columns))
            kept[block] = spectrum[block] * torch.complex(*weight)
        return torch.fft.irfftn(kept, grid, axes, norm)

    targets = check(layer, torch.randn(2, 9, *grid), torch.randn(2, 2, 9, *[1] * len(grid)))
    assert columns > 4 or {"_some_modes", "_from_few_modes"} <= set(targets)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.fft.rfft2(x)[1:, :, :2, :2],
        lambda x: torch.fft.rfft2(x).roll(3)[..., :2, :2],
        lambda x: torch.fft.rfft2(x).roll(1, 0)[..., :2, :2],
        lambda x: torch.fft.rfft2(x)[..., 1::7, 2:4],
        lambda x: torch.fft.rfft2(x, dim=(3, 2))[..., :2, :2],
        lambda x: torch.fft.rfft2(x).mul_(2)[..., :2, :2],
        lambda x: torch.fft.irfft2(torch.fft.rfft2(x)),
        lambda x: torch.fft.irfft2(
            F.pad((s := torch.fft.rfft2(x))[..., :3, :2], (0, 7, 0, 13)) + F.pad(s[..., 2:5, :2], (0, 7, 2, 11))
        ),
        lambda x: torch.fft.irfft2(torch.fft.rfft2(x) * 0),
        lambda x: torch.fft.irfft2(torch.fft.rfft2(x)[..., :2].conj(), (16, 16)),
        lambda x: torch.fft.irfft2(torch.fft.rfft2(x) * (torch.arange(16) % 7 == 1)[:, None]),
    ],
)
def test_other_uses_of_a_spectrum(function):
    check(function, torch.randn(2, 9, 16, 16))


def test_a_single_plane_stays_with_the_fft():
    assert "_fft_r2c" in check(lambda x: torch.fft.rfft2(x)[..., :8, :8], torch.randn(1, 1, 64, 64))


def test_a_product_in_place_keeps_its_dtype():
    check(lambda x, scale: x.sin().mul_(scale.double()).cos(), torch.randn(5, 20), torch.randn(20))


@given(st.integers(1, 40), st.integers(1, 21), st.integers(1, 37), st.data())
def test_the_kernels_for_any_modes(planes, height, width, data):
    rows = data.draw(st.lists(st.integers(0, height - 1), min_size=1, unique=True))
    columns = data.draw(st.lists(st.integers(0, width // 2), min_size=1, unique=True))
    block = ..., torch.tensor(rows)[:, None], columns
    grid = height, width
    scale = (height * width) ** -0.5
    x = torch.randn(planes, *grid)
    got = spectra.to_modes(x, spectra.waves(grid, rows, columns, scale, inverse=False))
    torch.testing.assert_close(got, torch.fft.rfft2(x.double(), norm="ortho")[block].cfloat(), rtol=0, atol=2e-6)

    modes = torch.randn(got.shape, dtype=torch.complex64)
    spectrum = torch.zeros(planes, height, width // 2 + 1, dtype=torch.complex128)
    spectrum[block] = modes.cdouble()
    got = spectra.from_modes(modes, spectra.waves(grid, rows, columns, scale, inverse=True))
    torch.testing.assert_close(got, torch.fft.irfft2(spectrum, grid, norm="ortho").float(), rtol=0, atol=2e-6)


def test_the_corners_of_a_spectrum_come_from_one_transform():
    def corners(x):
        spectrum = torch.fft.rfftn(x, dim=(2, 3, 4))
        spans = slice(2), slice(-3, None)
        return torch.cat([spectrum[:, :, a, b, :4].flatten(2) for a, b in product(spans, spans)], 2).imag

    assert check(corners, torch.randn(2, 9, 8, 12, 16)).count("_some_modes") == 1


@pytest.mark.parametrize("biased", [False, True])
def test_a_gated_unit_is_two_linear_layers(biased):
    def unit(x, weight, bias):
        value, _, gate = F.linear(x, weight, bias).split([24, 5, 24], -1)
        return value * F.gelu(gate)

    names = check(unit, torch.randn(3, 7, 20), torch.randn(53, 20) / 4, torch.randn(53) if biased else None)
    assert [name for name in names if name != "reshape"] == ["linear", "linear"]


@pytest.mark.parametrize("second", [slice(10, 40), slice(0, 40, 2), slice(-20, None)])
def test_other_runs_of_a_products_columns(second):
    check(lambda x, w: (y := x @ w)[:, :20] * y[:, second][:, :20], torch.randn(9, 12), torch.randn(12, 40))


ACTIVATIONS = [F.relu, F.leaky_relu, F.silu, F.gelu, torch.tanh, torch.sigmoid, lambda x: F.gelu(x, approximate="tanh")]


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_are_accurate_and_keep_nan(activation):
    special = torch.tensor([torch.nan, 1e30, -1e30, 0, 1e-20])
    x = torch.cat([torch.linspace(-120, 120, 4001), torch.linspace(-4, 4, 4001), special])[:, None]
    with torch.no_grad():
        call, names = compiled(lambda x: {"y": activation(x @ torch.ones(1, 1))}, [x], kernels=True)
    assert names == ["linear"]
    floor = 1e-37 if activation is torch.tanh else 3e-7
    torch.testing.assert_close(call([x])["y"], activation(x.double()).float(), rtol=5e-7, atol=floor, equal_nan=True)


IMAGE = (3, 6, 4, 6)  # equal sizes, so that a wrong axis would fit
LAYERS = [
    lambda x, w: F.conv2d(x, w, padding=1),
    lambda x, w: F.conv2d(x, w, padding=2, dilation=2),
    lambda x, w: F.conv2d(x, w[..., :1, :1]),
    lambda x, w: F.conv2d(torch.fft.irfft(torch.fft.rfft(x)), w[..., :1, :1]),
    lambda x, w: F.group_norm(x, 2),
    lambda x, w: F.layer_norm(x, [6]),
    lambda x, w: F.layer_norm(x, [4, 6]),
    lambda x, w: x @ w[..., 0, 0],
    lambda x, w: F.scaled_dot_product_attention(x, x, x),
]
STEPS = [
    *(lambda y, v, activation=activation: activation(y) for activation in ACTIVATIONS),
    lambda y, v: y + v,
    lambda y, v: v * y,
    lambda y, v: v.flatten(0, 1)[0] + y,
    lambda y, v: torch.add(y, v, alpha=2),
    lambda y, v: y * y,
    lambda y, v: 0.5 * y + 1,
    lambda y, v: (y.transpose(1, 3) * v).transpose(1, 3),
    lambda y, v: (y.reshape(3, 6, 2, 2, 2, 3) + v.flatten()[:1]).reshape(IMAGE),
    lambda y, v: (y[:, None] * v).sum(1),
    lambda y, v: y.clone().mul_(v).relu_(),
    lambda y, v: y + (z := y * v) + z.add_(1)[:1],
    lambda y, v: F.batch_norm(y, v.flatten()[:1].repeat(6), torch.arange(1, 7).to(y)),
]


@pytest.mark.parametrize("layer", LAYERS)
@given(st.lists(st.tuples(st.sampled_from(STEPS), st.tuples(*[st.booleans()] * 4)), min_size=1, max_size=5))
def test_any_elementwise_work_after_a_layer(layer, steps):
    def network(x, weight, *operands):
        x = layer(x, weight)
        for (step, _), operand in zip(steps, operands, strict=True):
            x = step(x, operand)
        return x

    operands = [torch.randn([n if full else 1 for n, full in zip(IMAGE, axes, strict=True)]) for _, axes in steps]
    check(network, torch.randn(IMAGE), filters(6, 6, 3, 3), *operands, tolerance=2e-5)


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("axes", range(16))
def test_every_way_to_broadcast_an_operand(layer, axes):
    operand = torch.randn([n if axes >> axis & 1 else 1 for axis, n in enumerate(IMAGE)])
    check(lambda x, w, v: layer(x, w) * v, torch.randn(IMAGE), filters(6, 6, 3, 3), operand, tolerance=1e-5)


def test_a_whole_block_becomes_one_kernel():
    def block(x, weight, mean, variance, film):
        y = F.batch_norm(F.conv2d(x, weight, padding=1), mean, variance, variance, mean)
        return F.relu(F.gelu(y * (1 + film) + film) + x, inplace=True)

    weights = filters(6, 6, 3, 3), torch.randn(6), torch.rand(6), torch.randn(3, 6, 1, 1)
    check(block, torch.randn(IMAGE), *weights, ops=["_permuted", "convolution"], tolerance=1e-5)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
        lambda x: F.interpolate(x, scale_factor=2, mode="bicubic").nan_to_num(),
        lambda x: x.mean((1, 2)),
    ],
)
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_value_that_is_not_finite_stays_where_torch_leaves_it(function, value):
    x = torch.randn(2, 3, 9, 8)
    call, _ = compiled(lambda x: {"y": function(x)}, [x.clone()], kernels=True)
    x[0, 1, 4, 4] = value
    torch.testing.assert_close(call([x])["y"], function(x), equal_nan=True)


def test_counts_stay_whole():
    def counts(x):
        return {"y": (x > 0).float().sum(1).long(), "z": ((x > 0).float().mean(1) * 49).long()}

    x = torch.randn(8, 49, 16)
    torch.testing.assert_close(compiled(counts, [torch.zeros_like(x)], kernels=True)[0]([x]), counts(x))


def test_a_loop_of_writes_copies_the_whole_once():
    def filled(x):
        out = torch.zeros_like(x)
        for column in range(4):
            out[:, column] += x[:, column:].sum(1)
        return out

    names = check(filled, torch.randn(3, 4))
    assert (names.count("select_scatter"), names.count("_write_select")) == (1, 3)


def written_view(h, *_):
    flat = torch.empty_like(h)
    flat.view(2, -1)[:] = h.flatten(1)
    return flat


@pytest.mark.parametrize(
    "rest",
    [
        lambda h, x, w: F.conv1d(h, w[..., :1]) + F.elu_(h),
        lambda h, x, w: (F.conv1d(x, 2 * w) + h) * F.elu_(h),
        lambda h, x, w: F.conv1d(F.pad(h, (1, 1), "circular"), w) + F.elu_(h),
        lambda h, x, w: F.conv_transpose1d(h, w, stride=3)[..., :4] + F.elu_(h),
        lambda h, x, w: F.group_norm(h, 2) + F.elu_(h),
        lambda h, x, w: F.layer_norm(h, [4]) * F.elu_(h),
        lambda h, x, w: h.flatten(1).relu_(),
        lambda h, x, w: (h + 1).view(2, 2, -1).chunk(2, 1)[1].mul_(2),
        written_view,
        lambda h, x, w: (h[0] @ h[1].T).fill_diagonal_(3),
        lambda h, x, w: (y := h * 2)[:, 1] + y.select_scatter(h[:, 0], 1, 1)[:, 2],
        lambda h, x, w: (y := h * 2).slice_scatter(y[..., :3], 2, 1),
        lambda h, x, w: (y := h * 2).select_scatter(h[:, 0], 1, 1) + y,
        lambda h, x, w: torch.view_as_complex(h.unflatten(2, (2, 2))).abs(),
        lambda h, x, w: h.as_strided((2, 3), (8, 2), 1),
        lambda h, x, w: F.scaled_dot_product_attention(*[h[:, None]] * 3, is_causal=True),
    ],
)
def test_later_writes_and_ops_that_depend_on_strides(rest):
    check(lambda x, w: rest(F.conv1d(x, w), x, w), torch.randn(2, 4, 6), filters(4, 4, 3), tolerance=2e-5)


@pytest.mark.parametrize("sizes", [(30, 58), (4, 82), (7, 21), (11, 77)])
@pytest.mark.parametrize("axes", [1, 2])
def test_upsampling_takes_the_pixels_that_float32_torch_takes(sizes, axes):
    def layer(x):
        return {"y": getattr(F, f"conv{axes}d")(F.interpolate(x, size=sizes[1]), weight)}

    x, weight = torch.randn(2, 3, *[sizes[0]] * axes), filters(4, 3, *[3] * axes)
    with torch.no_grad():
        torch.testing.assert_close(compiled(layer, [x], kernels=True)[0]([x]), layer(x), rtol=0, atol=1e-4)
