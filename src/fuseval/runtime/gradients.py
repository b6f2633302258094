"""Ties a compiled call into autograd's graph.

It saves only its inputs. A backward pass computes the call again together with its derivative: compiled, if only the
inputs' gradients are wanted, and plainly for a parameter's gradient or a second derivative.
"""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..compiler.internals import is_batched, is_gradient_wanted
from ..compiler.program import Tensors

Plain = Callable[[Tensors], Tensors]  # runs under autograd, on inputs that are leaves


@dataclass(frozen=True)
class Differentiable:
    plain: Plain
    parameters: Tensors
    # Sets up the model as it was during the call.
    as_it_was: Callable[[], contextlib.AbstractContextManager[Any]]
    # From a name for a derivative, that derivative and its inputs: its results by a program, or None.
    compiled: Callable[[Hashable, Plain, Tensors], Tensors | None] | None = None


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
        call: Differentiable = ctx.call
        sources = ctx.saved_tensors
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
                pairs = [
                    (outputs[at], g) for at, g in zip(present, leaves[count:], strict=True) if outputs[at].requires_grad
                ]
                found = _gradients(pairs, targets, create_graph)
            return [torch.empty(0) if gradient is None else gradient for gradient in found]

        inputs = [*sources[:count], *(gradients[at] for at in present)]
        with call.as_it_was():
            values = None
            if call.compiled and wanted[-1] < count:
                values = call.compiled((wanted, present), lambda leaves: derivative(leaves, False), inputs)
            values = values or derivative([value if is_batched(value) else value.detach() for value in inputs], False)
        if torch.is_grad_enabled():  # create_graph=True
            values = attached(
                values, [True] * len(values), inputs, Differentiable(derivative, call.parameters, call.as_it_was)
            )
        for at, value in zip(wanted, values, strict=True):
            # An empty one stands for none. An optimizer decays a parameter whose gradient is zero.
            results[at] = value if value.shape == sources[at].shape else None
        return None, *results


def _gradients(pairs: Sequence[tuple[Tensor, Tensor]], targets: Tensors, create_graph: bool) -> Sequence[Tensor | None]:
    if not pairs:
        return [None] * len(targets)
    outputs, cotangents = zip(*pairs, strict=True)
    return torch.autograd.grad(outputs, targets, cotangents, create_graph=create_graph, allow_unused=True)
