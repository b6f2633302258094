"""Finds the values whose last digits matter, so that coarser arithmetic stays away from them."""

from typing import Any

from torch import fx

from ..families import Family, family_of
from ..nodes import arguments_of, is_tensor, meta_of, name_of

# Ops whose results move only a little when their floating-point arguments do.
_CONTINUOUS = frozenset(
    [
        "reshape",
        "permute",
        "expand",
        "slice",
        "select",
        "diagonal",
        "unfold",
        "view_as_real",
        "view_as_complex",
        "repeat",
        "getitem",
        "_to_copy",
        "add",
        "sub",
        "rsub",
        "mul",
        "neg",
        "abs",
        "addcmul",
        "lerp",
        "complex",
        "conj_physical",
        "exp",
        "expm1",
        "sin",
        "cos",
        "tanh",
        "erf",
        "sigmoid",
        "maximum",
        "minimum",
        "clamp",
        "clamp_min",
        "clamp_max",
        "relu",
        "leaky_relu",
        "_prelu_kernel",
        "elu",
        "celu",
        "gelu",
        "silu",
        "mish",
        "softplus",
        "softshrink",
        "hardtanh",
        "hardsigmoid",
        "hardswish",
        "glu",
        "where",
        "masked_fill",
        "sum",
        "mean",
        "amax",
        "amin",
        "max",
        "min",
        "var",
        "std",
        "var_mean",
        "std_mean",
        "linalg_vector_norm",
        "logsumexp",
        "cumsum",
        "_softmax",
        "_safe_softmax",
        "_log_softmax",
        "cat",
        "stack",
        "flip",
        "roll",
        "slice_scatter",
        "select_scatter",
        "_fft_r2c",
        "_fft_c2r",
        "_fft_c2c",
    ]
)
_CONTINUOUS_FAMILIES = Family.TRAILING, Family.PRODUCT, Family.GATHER, Family.SCATTER
_STEEP_AT_ZERO = {"sqrt": "self", "rsqrt": "self", "reciprocal": "self", "log": "self", "pow": "self", "div": "other"}
_KEEP_POSITIVE = {"reshape", "permute", "expand", "_to_copy", "sqrt", "sum", "mean"}
_LEARNED = {"convolution", "mm", "addmm"}


def is_delicate(node: fx.Node) -> bool:
    return node.meta.get("delicate", True)


def mark_delicate_values(graph: fx.Graph, outputs_too: bool) -> None:
    """They reach a comparison, a sign, rounding, an index, or a root or division without an epsilon.

    With `outputs_too`, unseen code gets the results, so a node must also pass a later layer before it gets there.
    """
    delicate: set[fx.Node] = set()
    exposed: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node.op == "output":
            exposed.update(node.all_input_nodes if outputs_too else ())
        elif node.op == "call_function":
            delicate.update(node.all_input_nodes if node in delicate else _delicate_arguments(node))
            if node in exposed and name_of(node) not in _LEARNED:
                exposed.update(node.all_input_nodes)
    for node in graph.nodes:
        node.meta["delicate"] = node in delicate or node in exposed


def _delicate_arguments(node: fx.Node) -> list[fx.Node]:
    name = name_of(node)
    if is_tensor(node) and not (meta_of(node).dtype.is_floating_point or meta_of(node).dtype.is_complex):
        return node.all_input_nodes
    if name in _CONTINUOUS or family_of(node.target) in _CONTINUOUS_FAMILIES:
        return []
    given = arguments_of(node) if name in _STEEP_AT_ZERO else {}
    if not given or given.get("rounding_mode"):
        return node.all_input_nodes
    exponent = given.get("exponent")
    steep = given[_STEEP_AT_ZERO[name]]
    smooth = isinstance(exponent, int | float) and exponent >= 1
    return [steep] if isinstance(steep, fx.Node) and not (smooth or _has_epsilon(steep)) else []


def _has_epsilon(node: Any) -> bool:
    """Whether a positive number was added to the value, or is its floor."""
    while name_of(node) in _KEEP_POSITIVE:
        node = node.args[0]
    if name_of(node) not in ("add", "clamp", "clamp_min"):
        return False
    given = arguments_of(node)
    number = given.get("other", given.get("min"))
    return isinstance(number, int | float) and number > 0
