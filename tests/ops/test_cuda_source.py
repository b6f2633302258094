"""The CUDA kernels' own source and their launchers, run on the host, against the torch versions in float64."""

import sys
from types import SimpleNamespace

import pytest
import torch
from simulated.build import cuda_module

from fuseval.ops import atomization, error_stats

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the shim needs ucontext")
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]


@pytest.fixture
def both(monkeypatch):
    """Compares an op's CUDA kernel on some arguments with its torch version on the same in float64."""
    module = cuda_module()
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=0))

    def compare(op, prediction, label, *rest):
        monkeypatch.setitem(op.__globals__, "cuda_kernels", lambda: module)
        versions = op.__globals__["_OP"]
        expected = versions.fallback(prediction.double(), label.double(), *rest)
        got = versions.cuda(prediction, label, *rest)
        torch.testing.assert_close(got, expected, rtol=1e-10, atol=1e-10, equal_nan=True)

    return compare


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "groups"), [(1, 1), (33, None), (700, None), (700, 3)])
def test_error_stats(both, dtype, rows, groups):
    prediction, label = torch.randn(2, rows, 3).to(dtype)
    label[5::50, 1] = torch.nan
    group = groups and torch.randint(groups, (rows,))
    both(error_stats, prediction, label, torch.rand(rows) < 0.9, group, groups or 1, True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("per_atom", [False, True])
def test_atomization(both, dtype, per_atom):
    counts = torch.tensor([1, 31, 32, 33, 100])
    owner = torch.repeat_interleave(counts)
    table = 1e3 * torch.randn(9, dtype=torch.float64)
    both(atomization, *torch.randn(2, 5).to(dtype), counts, torch.randint(1, 9, owner.shape), owner, table, per_atom)
