"""`fuseval info --check`: the kernels and small passes on this machine's device, against their plain versions."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from .. import AtomisticEvaluator, FlowEvaluator, VelocityField, ops
from ..compiler import describe
from ..compiler.agreement import discrepancy
from ..compiler.internals import tree_flatten
from ..ops.dispatch import OPS, Op
from ..runtime.planner import now
from .demo_models import PairPotential, Velocity, clusters

_TOLERANCE = 4e-3  # of a pass, since cuDNN convolves in TF32
_KERNEL_TOLERANCE = 1e-4


class Check(NamedTuple):
    name: str
    ours: Callable[[], Any] | None  # None: it does not run on this device
    plain: Callable[[], Any]
    tolerance: float
    needs: frozenset[str] = frozenset()  # the optimizations that an evaluator has to use


def _of_kernel(op: Op, device: torch.device) -> Check:
    example = op.example(device)
    kernel = op.pick(example[0])
    if kernel is not op.fallback and device.type != "cpu":  # without the fallback that would hide a failure
        kernel = op.gpu_kernel()
    ours = None if kernel is op.fallback else functools.partial(kernel, *example)
    return Check(op.name, ours, functools.partial(op.fallback, *example), _KERNEL_TOLERANCE)


def _checks(device: torch.device) -> Iterator[Check]:
    yield from (_of_kernel(op, device) for op in OPS)
    fields = [{"input": torch.randn(8, 1, 64), "target": torch.randn(8, 1, 64)} for _ in range(4)]
    structures = [clusters(4) for _ in range(8)]
    velocity = VelocityField(Velocity()).to(device)
    potential = PairPotential().to(device)
    evaluators: dict[str, Callable[..., Any]] = {
        "flow": lambda **options: FlowEvaluator(copy.deepcopy(velocity), fields, n_steps=8, **options),
        "potential": lambda **options: AtomisticEvaluator(copy.deepcopy(potential), structures, **options),
    }
    generated = frozenset({"triton"} if ops.backend(device) == "triton" else ())
    for name, make in evaluators.items():
        yield Check(name, make(progress=False), make(tune=False, progress=False), _TOLERANCE, generated)
    graphed = evaluators["flow"](graphs=True, progress=False) if device.type not in ("cpu", "mps", "xpu") else None
    yield Check(
        "flow, graphs", graphed, evaluators["flow"](tune=False, progress=False), _TOLERANCE, frozenset({"graphs"})
    )


def _timed(function: Callable[[], Any], device: torch.device) -> tuple[list[torch.Tensor], float]:
    """The results of a second call, and its seconds."""
    function()
    begin = now(device)
    results = function()
    seconds = now(device) - begin
    return [torch.as_tensor(value) for value in tree_flatten(results)[0]], seconds


def _outcome(check: Check, device: torch.device) -> tuple[bool, str]:
    if check.ours is None:
        return True, f"not used on {device.type}"
    try:
        got, ours = _timed(check.ours, device)
        expected, plain = _timed(check.plain, device)
    except Exception as error:
        return False, f"FAILED: {describe(error)}"
    gap = discrepancy(got, expected)
    figures = f"{gap:>10.0e}{1e3 * plain:>10.2f}{1e3 * ours:>10.2f}"
    if check.needs and not check.needs <= (explanation := check.ours.explain()).optimizations:  # type: ignore[attr-defined]
        return False, f"{figures}  FAILED: {', '.join(check.needs)} not used\n{explanation}"
    return gap <= check.tolerance, f"{figures}  {'ok' if gap <= check.tolerance else 'FAILED'}"


def run_checks(device: torch.device) -> None:
    """Print a row for each check, and raise if one fails."""
    print(f"\n{f'on {device}':<16}{'deviation':>10}{'plain ms':>10}{'ours ms':>10}")
    failed = []
    torch.manual_seed(0)
    for check in _checks(device):
        passed, text = _outcome(check, device)
        print(f"{check.name:<16}{text}", flush=True)
        failed += [] if passed else [check.name]
    if failed:
        raise ValueError(f"these checks failed: {'; '.join(failed)}. FUSEVAL_BACKEND=torch turns our kernels off.")
