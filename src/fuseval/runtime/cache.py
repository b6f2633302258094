"""Plans and programs, kept for as long as their model lives. They hold no weights, and don't keep it alive."""

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from ..compiler import Unsupported, Variant
from .gradients import Derivative
from .graphs import Graphs
from .plan import Plan

_MOST_ENTRIES = 1024  # of one model, counting each of its compiled modules
_CACHES: dict[int, dict[Hashable, "Entry"]] = {}


@dataclass
class Entry:
    """What is remembered of one kind of call of a model."""

    plan: Plan | None = None
    variants: dict[Hashable, list[Variant]] = field(default_factory=lambda: defaultdict(list))
    refusals: dict[int, Unsupported] = field(default_factory=dict)  # of a module, by the outline of its state
    pays: bool = False  # whether a module has been timed, and was not slower when compiled
    derivative: Derivative | None = None  # what a module's last compiled backward pass asked for
    repeats: bool = False  # whether one call of a module has had two backward passes
    graphs: Graphs | None = None
    budget: int | None = None  # bytes of a device's memory. It is set once, since the chunks decide the bits
    turn: int = 0  # counts the passes, so that each checks another piece

    def graphs_on(self, device: torch.device) -> Graphs:
        self.graphs = self.graphs or Graphs(device)
        return self.graphs

    def settle(self, plan: Plan) -> Plan:
        """The one place where a plan changes: once in the first call, and after that only if a check fails."""
        self.plan = plan
        return plan


def entry_for(model: Any, key: Hashable) -> Entry:
    if id(model) not in _CACHES:
        with contextlib.suppress(TypeError):  # it can't be referred to weakly, so nothing is kept
            weakref.finalize(model, _CACHES.__delitem__, id(model))
            _CACHES[id(model)] = {}
    entries = _CACHES.get(id(model), {})
    entries[key] = entries.pop(key) if key in entries else Entry()
    if len(entries) > _MOST_ENTRIES:
        del entries[next(iter(entries))]
    return entries[key]


def forget(model_id: int) -> None:
    _CACHES.get(model_id, {}).clear()
