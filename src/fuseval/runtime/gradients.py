"""Ties a compiled call into autograd's graph.

If only the inputs' gradients are wanted, a program gives them. For a parameter's gradient or a second derivative, the
call is computed again plainly, from its saved inputs.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compiler import Bound, GuardFailure
from ..compiler.internals import (
    is_batched,
    is_gradient_wanted,
    is_implicit_zero,
    retains_graph,
    run_backward,
    without_autocast,
)
from ..compiler.program import Paused, Sizes, Tensors
from .splitting import SplitCall, joined, side_by_side

Plain = Callable[[Tensors], Tensors]  # runs under autograd, on inputs that are leaves


class Derivative(NamedTuple):
    """What a backward pass asks of a call, by position."""

    wanted: tuple[int, ...]  # among the inputs, and then the parameters
    present: tuple[int, ...]  # the outputs that have a gradient


class PausedCall(SplitCall):
    """A forward and a backward pass as one program, which waits between them for the outputs' gradients."""

    def execute(self, bound: Bound, tensors: Tensors, sizes: Sizes) -> Paused:
        parts = self.in_parts(bound, tensors, sizes, _plainly(bound.program.until_the_pause))
        if None in sizes:
            raise GuardFailure("a size shows only in the backward pass")

        def resume(cotangents: Sequence[Tensor | None]) -> Tensors:
            answers = zip(*(_shares(parts, at, value) for at, value in enumerate(cotangents)), strict=True)
            tasks = [functools.partial(_gradients, part, own) for part, own in zip(parts, answers, strict=True)]
            return joined(side_by_side(tasks))

        return Paused(joined([part.tensors for part in parts]), resume)


def _plainly[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        with torch.no_grad(), without_autocast():
            return function(*args, **kwargs)

    return call


def _shares(parts: Sequence[Paused], output: int, cotangent: Tensor | None) -> Sequence[Tensor | None]:
    if cotangent is None or len(parts) == 1:
        return [cotangent] * len(parts)
    return cotangent.split([len(part.tensors[output]) for part in parts])


def _gradients(part: Paused, cotangents: Any) -> Tensors:
    """The program's results begin with the outputs."""
    return _plainly(part.resume)(cotangents)[len(cotangents) :]


@dataclass(frozen=True)
class Differentiable:
    plain: Plain
    parameters: Tensors
    # Sets up the model as it was during the call.
    as_it_was: Callable[[], contextlib.AbstractContextManager[Any]]
    # From the inputs and the outputs' gradients: the inputs' gradients by a program, or None.
    compiled: Callable[[Derivative, Tensors, Tensors], Tensors | None] | None = None


def attached(outputs: Tensors, differentiable: Sequence[bool], inputs: Tensors, call: Differentiable) -> Tensors:
    """The call's `outputs`, as results of its inputs and parameters."""
    return _Attach.apply((outputs, differentiable, call), *inputs, *call.parameters)


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, given: tuple[Tensors, Sequence[bool], Differentiable], *sources: Tensor) -> Any:
        outputs, differentiable, ctx.call = given
        outputs = tuple(output.detach() for output in outputs)
        ctx.save_for_backward(*sources)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(output for output, flag in zip(outputs, differentiable, strict=True) if not flag))
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        sources = ctx.saved_tensors
        call: Differentiable = ctx.call
        if not retains_graph():
            del ctx.call  # it holds what a paused program has kept, which autograd does not free
        count = len(sources) - len(call.parameters)
        nodes = enumerate(node for node, _ in ctx.next_functions)
        wanted = tuple(at for at, node in nodes if is_gradient_wanted(node) and sources[at].requires_grad)
        present = tuple(at for at, gradient in enumerate(gradients) if gradient is not None)
        results: list[Tensor | None] = [None] * len(sources)
        if not (wanted and present):
            return None, *results

        def derivative(leaves: Tensors, create_graph: bool = True) -> Tensors:
            with torch.enable_grad():
                targets = [(*leaves[:count], *call.parameters)[at] for at in wanted]
                for target in targets:
                    target.requires_grad_()
                outputs = call.plain(leaves[:count])
                return gradients_of([outputs[at] for at in present], targets, leaves[count:], create_graph)

        inputs = [*sources[:count], *(gradients[at] for at in present)]
        with call.as_it_was():
            values = None
            if call.compiled and not any(is_batched(value) or is_implicit_zero(value) for value in inputs):
                values = call.compiled(Derivative(wanted, present), inputs[:count], inputs[count:])
            values = values or derivative([value if is_batched(value) else value.detach() for value in inputs], False)
        if torch.is_grad_enabled():  # create_graph=True
            values = attached(
                values, [True] * len(values), inputs, Differentiable(derivative, call.parameters, call.as_it_was)
            )
        for at, value in zip(wanted, values, strict=True):
            # An optimizer decays a parameter whose gradient is zero, but not one that has none.
            results[at] = value if value.shape == sources[at].shape else None
        return None, *results


def gradients_of(outputs: Tensors, targets: Tensors, cotangents: Tensors, create_graph: bool = False) -> list[Tensor]:
    """An empty tensor stands for a target that the outputs don't depend on."""
    pairs = [(output, cotangent) for output, cotangent in zip(outputs, cotangents, strict=True) if output.requires_grad]
    found: Sequence[Tensor | None] = [None] * len(targets)
    if pairs:
        outputs, cotangents = zip(*pairs, strict=True)
        found = run_backward(outputs, cotangents, targets, create_graph)
    return [torch.empty(0) if gradient is None else gradient for gradient in found]
