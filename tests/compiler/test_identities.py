"""The pass that drops products with one and divisions by one."""

from collections.abc import Callable

import pytest
import torch
from torch import Tensor
from toys import compiled


def exact_names(function: Callable[[Tensor], Tensor]) -> list[str]:
    """The names of the step's nodes, once it has given torch's own values and left its input alone."""
    x = torch.tensor([[0.0, -0.0, 1e-40, -2.5, 3.0, 7.0]])
    given = x.clone()
    call, names = compiled(lambda x: {"y": function(x)}, [torch.rand_like(x)])
    torch.testing.assert_close(call([given])["y"], function(x), rtol=0, atol=0)
    assert torch.equal(given, x)
    return names


@pytest.mark.parametrize("function", [lambda x: x * 1, lambda x: 1.0 * x, lambda x: x / 1.0, lambda x: x * 1 / 1])
def test_a_scale_of_one_is_dropped(function: Callable[[Tensor], Tensor]) -> None:
    assert exact_names(lambda x: function(x).sin()) == ["sin"]


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: x * 2, "mul"),
        (lambda x: (x > 0) * 1.0, "mul"),
        (lambda x: x.long() / 1, "div"),
        (lambda x: x.div(1, rounding_mode="floor"), "div"),
        (lambda x: (x + 0).reciprocal(), "add"),
    ],
)
def test_what_changes_a_value_or_a_dtype_stays(function: Callable[[Tensor], Tensor], name: str) -> None:
    assert name in exact_names(function)


def test_a_write_to_the_product_does_not_reach_its_factor() -> None:
    def written(x: Tensor) -> Tensor:
        h = x + 2
        copy = h * 1
        copy[:, 0] = 5
        return copy + h

    x = torch.randn(3, 16)
    call, _ = compiled(lambda x: {"y": written(x)}, [torch.rand_like(x)], kernels=True)
    torch.testing.assert_close(call([x])["y"], written(x))
