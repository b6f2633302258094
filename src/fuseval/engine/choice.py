"""A chosen plan, with what was learnt in choosing it, and the checks that it has to keep passing."""

from dataclasses import dataclass, field
from typing import Any

import torch

from .graphs import Graphs
from .guard import modules_of
from .job import Blocked, Job, Outputs, R, discrepancy
from .plan import Plan, Verdict
from .program import Code
from .screen import Screening, probe_rows

_CONVOLUTIONS = torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d


@dataclass
class Choice:
    """It holds no weights."""

    plan: Plan
    reason: str
    verdicts: list[Verdict] = field(default_factory=list)
    deviation: float | None = None  # of bfloat16 from full precision
    threads: int = 1  # chunks are cut for this many lanes, used or not, so that both trials share one trace
    ops: list[Any] | None = None  # of the call whose rows were last probed thoroughly
    codes: dict[Any, Code] = field(default_factory=dict)
    graphs: Graphs | None = None

    def tolerance(self, job: Job[R], plan: Plan) -> float:
        # By default cuDNN convolves in TF32 or not, depending on the batch size.
        convolves = job.device.type == "cuda" and any(isinstance(m, _CONVOLUTIONS) for m in modules_of(job.model))
        rounding = 1e-9 if job.dtype == torch.float64 else 2e-3 if convolves else 5e-5
        return max(rounding, 3 * (self.deviation or 0.0) * plan.bf16)

    def agree(self, job: Job[R], plan: Plan, got: Outputs, expected: Outputs) -> None:
        if (gap := discrepancy(got, expected, job.error_scale)) > self.tolerance(job, plan):
            raise Blocked(f"it differs from the plain call by {gap:.1e}")

    def probe(self, job: Job[R], seen: Screening[R], always: bool = False) -> None:
        """If rows are regrouped, see that they still don't affect each other."""
        if always or self.plan.rows is not None:
            thorough = self.ops != seen.fingerprint.ops
            probe_rows(job, job.runner(job.model), seen, self.tolerance(job, Plan()), thorough)
            self.ops = seen.fingerprint.ops
