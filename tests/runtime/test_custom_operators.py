"""A native operator may trust its indices, as MatGL's do, and crash on those that a trace makes up."""

import pytest
import torch
from torch import Tensor, nn

from fuseval import accelerated

SEEN = []


@torch.library.custom_op("fuseval_tests::gathered", mutates_args=())
def gathered(values: Tensor, indices: Tensor) -> Tensor:
    SEEN.append((len(values), len(indices)))
    return values[indices % len(values)]


class Gathering(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(4, 8), nn.SiLU(), nn.Linear(8, 4), nn.SiLU())

    def forward(self, values, indices):
        return gathered(self.inner(values), indices).tanh()


@pytest.mark.parametrize("count", [10, 25])
def test_a_custom_operator_gets_only_the_callers_indices(count):
    model = Gathering()
    inputs = torch.randn(10, 4), torch.randint(10, (count,))
    SEEN.clear()
    with torch.no_grad():
        expected = model(*inputs)
        with accelerated(model) as modules:
            torch.testing.assert_close(model(*inputs), expected)
    assert set(SEEN) == {(10, count)}
    assert modules.section().modules == ["inner"]
