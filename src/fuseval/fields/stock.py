"""Recognises flowpde's own methods, which the fused path may stand in for. flowpde is never imported."""

from types import FunctionType
from typing import Any


def is_stock(owner: Any, kind: str, *methods: str) -> bool:
    """Whether these methods of `owner` are those of flowpde's class `kind`: not overridden, wrapped or patched."""
    for name in methods:
        function = getattr(getattr(owner, name, None), "__func__", None)
        if not isinstance(function, FunctionType) or function.__qualname__ != f"{kind}.{name}":
            return False
        if not function.__globals__.get("__name__", "").startswith("flowpde."):  # a wrapper copies the name
            return False
    return True


def stock_network(objective: Any) -> Any:
    """The network that `objective` would integrate with flowpde's stock sampler; None if it has another."""
    wraps = not hasattr(objective, "sample") or is_stock(objective, "FlowMatchingObjective", "sample")
    flow = getattr(objective, "flow", None) if wraps else objective
    return flow.model if flow is not None and is_stock(flow, "NeuralODEFlow", "sample", "_make_solver") else None
