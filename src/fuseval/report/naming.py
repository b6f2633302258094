"""Reads `metrics=`: names, functions and dicts of functions, alone or in a list."""

from collections.abc import Callable, Mapping
from typing import Any


def listed(metrics: Any) -> list[Any]:
    metrics = getattr(metrics, "metrics", metrics)  # flowpde's EvalMetrics
    return [metrics] if isinstance(metrics, str | Mapping) or callable(metrics) else list(metrics)


def named(metrics: Any) -> dict[str, Callable[..., Any] | None]:
    """Each metric's name, with the user's function, or with None if it was asked for by name."""
    functions: dict[str, Callable[..., Any] | None] = {}
    for metric in listed(metrics):
        entries: Mapping[str, Any]
        if isinstance(metric, str):
            entries = {metric: None}
        elif isinstance(metric, Mapping) and all(map(callable, metric.values())):
            entries = metric
        elif callable(metric):
            entries = {getattr(metric, "__name__", type(metric).__name__): metric}
        else:
            raise ValueError(f"Unknown metric {metric!r}: expected a name, a function, or a dict of functions.")
        for name, function in entries.items():
            if functions.setdefault(name, function) is not function:
                raise ValueError(f"two metrics are named {name!r}. Name them in a dict: {{'name': function}}.")
    return functions
