"""The text of `explain()`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..ops import backend
from .passes import Pass


def explanation(passes: Sequence[Pass[Any]], spent: Mapping[str, float]) -> str:
    """`passes` has one entry for each stretch of like batches. `spent` is in seconds."""
    device = passes[0].job.device
    lines = [f"Scoring: {backend(device)} kernels on {device}."]
    for number, one in enumerate(passes, 1):
        lines += _model(one, f"Model, on stretch {number} of like batches" if len(passes) > 1 else "Model")
    shares = ", ".join(f"{name} {spent[name]:.3f} s" for name in ("loading", "checks", "model", "scoring"))
    return "\n".join([*lines, f"Time: {sum(spent.values()):.3f} s ({shares})."])


def _model(one: Pass[Any], heading: str) -> Iterator[str]:
    used = one.used
    yield f"{heading}: {'the plain call' if used.plan == one.plain else 'tuned'}; {used.reason}."
    for lever, kept, gain, reason in used.verdicts:
        yield f"  {lever:<21} {'kept' if kept else 'not used':<9} {f'{gain:.2f}x' if gain else '':>6}  {reason}"
    if one.dropped:
        yield f"A plan was dropped: {one.dropped}."
    if one.plain.bf16:
        measured = "was not measured" if used.deviation is None else f"is {used.deviation:.1e} of the model's output"
        precision = "bf16" if used.plan.bf16 else "full"
        yield f"Precision: {precision}; the deviation of bf16 from full precision {measured}."
