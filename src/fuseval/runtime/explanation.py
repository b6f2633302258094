"""What `explain()` returns."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..compiler import Bound
from ..ops import backend
from .plan import Scope


@dataclass
class Section:
    """How the model ran on batches of one kind."""

    scope: Scope
    reason: str = ""  # why no more was compiled
    used: dict[str, str] = field(default_factory=dict)  # optimizations, and what each did
    unused: dict[str, str] = field(default_factory=dict)  # others, and why not
    modules: list[str] = field(default_factory=list)  # those that were compiled, if the whole call was not
    not_compiled: dict[str, str] = field(default_factory=dict)  # by module: the op or attribute, and the user's line
    notes: list[str] = field(default_factory=list)

    def lines(self) -> Iterator[str]:
        names = f" ({', '.join(self.modules[:6])}{', ...' * (len(self.modules) > 6)})" if self.modules else ""
        yield f"Compiled: {self.scope.value}{names}{f'; {self.reason}' if self.reason else ''}."
        yield from (f"  {name:<12} used      {what}" for name, what in self.used.items())
        yield from (f"  {name:<12} not used  {why}" for name, why in self.unused.items() if name not in self.used)
        yield from (f"  not compiled: {name}: {why}" for name, why in self.not_compiled.items())
        yield from self.notes


class Explanation(str):
    """Text to print, with the same facts as attributes."""

    sections: Sequence[Section] = ()  # one for each kind of batch
    seconds: Mapping[str, float] = {}  # spent on loading, checks, the model and scoring

    @classmethod
    def of(cls, sections: Sequence[Section], seconds: Mapping[str, float], device: torch.device) -> "Explanation":
        lines = [line for section in sections for line in section.lines()]
        if seconds:
            shares = ", ".join(f"{name} {spent:.3f} s" for name, spent in seconds.items())
            lines = [f"Scoring: {backend(device)} kernels on {device}.", *lines]
            lines.append(f"Time: {sum(seconds.values()):.3f} s ({shares}).")
        explanation = cls("\n".join(lines))
        explanation.sections = sections
        explanation.seconds = seconds
        return explanation

    @property
    def optimizations(self) -> set[str]:
        """The names of those that were used."""
        return {name for section in self.sections for name in section.used}


def optimizations_of(bound: Bound) -> dict[str, Any]:
    graph = bound.program.graph
    kernels = sum("channels" in node.meta for node in graph.step_nodes)
    programs = graph.names.count("row_program")
    fused = graph.names.count("triton_kernel")
    found = {
        "tracing": f"{len(bound.recording.trace.steps)} recorded steps run as {len(graph.names)}",
        "kernels": kernels and f"{kernels} layers and pointwise chains run in our kernels",
        "winograd": graph.winograd and f"convolutions take fewer products; the output moves by {bound.deviation:.0e}",
        "row_fusion": programs and f"the work on edges and atoms runs tile by tile in {programs} kernels",
        "triton": fused and f"pointwise chains, norms, gathers and scatters run in {fused} generated kernels",
        "inductor": graph.optimizations.inductor and "Inductor compiles the step",
    }
    return {name: what for name, what in found.items() if what}
