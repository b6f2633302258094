"""Looks at the user's code for one layout of batch, and in the first call chooses the plan."""

import contextlib
import functools
import math
import operator
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..compiler import CompiledCall, GuardFailure, ModelError, Optimizations, Snapshot, Unsupported, Variant
from ..compiler.agreement import discrepancy
from ..compiler.call import Look
from ..compiler.internals import uncompiled
from ..compiler.tracing.tracer import Function, record
from ..ops import backend
from ..ops.devices import synchronize
from ..ops.dispatch import cpu_kernels
from .cache import Entry
from .graphs import SMALL_TENSOR_BYTES, mean_tensor_bytes
from .plan import Plan, Scope, first_not_slower
from .randomness import rewinder
from .workload import Batch, Outputs, Workload

clock = time.perf_counter


def now(device: torch.device) -> float:
    """The time, once the device has caught up."""
    synchronize(device)
    return clock()


@contextlib.contextmanager
def precision(device: torch.device, bf16: bool) -> Iterator[None]:
    # Casts must not be cached: inside the caller's own autocast they would outlive the pass.
    with torch.autocast(device.type, torch.bfloat16, cache_enabled=False) if bf16 else contextlib.nullcontext():
        yield


class Earlier(NamedTuple):
    """What an evaluator's last pass saw of the user's code. It refers to the model, so no cache may hold it."""

    state: Snapshot
    look: Look


class Planner[B: Batch]:
    """Makes compiled calls for batches like `first`. Any method may raise `Unsupported`."""

    def __init__(self, workload: Workload[B], first: B, entry: Entry, earlier: Earlier | None) -> None:
        self.workload = workload
        self.first = first
        self.entry = entry
        roots = workload.roots(first)
        same = earlier and all(map(operator.is_, earlier.state.roots, roots)) and earlier.state.is_unchanged()
        self.earlier = earlier.look if earlier and same else None
        self.state = earlier.state if earlier and same else Snapshot(*roots)
        self.function, self.inputs = workload.function(first)

    def _tensors(self, batch: B, turn: int = 0) -> Any:
        return self.workload.arguments(batch, self.first, turn)

    def _in_precision(self, bf16: bool) -> Function:
        return precision(self.workload.device, True)(self.function) if bf16 else self.function

    def _call(self, plan: Plan) -> CompiledCall:
        return CompiledCall(
            self._in_precision(plan.bf16),
            self.inputs,
            self.state,
            plan.optimizations,
            self.entry.variants[plan.bf16],
            error_scale=self.workload.error_scale(),
        )

    def look_by_first_batch(self, plan: Plan) -> tuple[CompiledCall, Outputs] | None:
        """The last pass's program, and the results that it has yet to be seen to give for the first batch.

        Where a GPU waits for launches, that batch costs the user's code no more than a piece of it, and the program
        has to run on it anyway.
        """
        workload = self.workload
        if self.earlier is None or workload.device.type == "cpu" or workload.calls_per_batch > 1 or plan.bf16:
            return None
        if self.earlier.variant.guarded or self.earlier.variant.mixing:
            return None
        call = self._call(plan)
        with contextlib.suppress(Exception):  # a full look finds the cause
            found = call.find(self._tensors(self.first)) if call.bind_unchecked(self.earlier) else None
            if found and mean_tensor_bytes(*found) < SMALL_TENSOR_BYTES:
                return call, self._plain_results()
        return None

    def _plain_results(self) -> Outputs:
        """For the first batch. The model, the batch and the random stream are left as they were."""
        workload = self.workload
        batch = self.first
        if not workload.copies_batch:
            batch = batch.with_tensors([tensor.clone() for tensor in batch.tensors()])
        rewind = rewinder(workload.roots(self.first), workload.device)
        try:
            with uncompiled():
                return workload.plain(batch)
        finally:
            rewind()

    def look(self, plan: Plan) -> tuple[Plan, CompiledCall]:
        """Trace the user's code on the smallest piece of the first batch that shows what it does on the others."""
        workload = self.workload
        call = self._call(plan)
        variants = call.variants
        # Which path a model takes may depend on the piece, and the bits of the result with it.
        # Inductor compiles again for a piece of a new size.
        fixed = plan.optimizations.inductor or any(variant.branches for variant in variants)
        turn = 0 if fixed else self.entry.turn
        while pieces := workload.pieces(self.first, plan.level, turn):
            if self.earlier and call.look_again(self.earlier, self._tensors(pieces[0], turn)):
                return plan, call
            accept = has_symbols if plan.level else serves_real_batches
            first, *others = (self._tensors(piece, turn) for piece in pieces)
            for _ in range(2 if self.state.scripted else 1):  # TorchScript does more in its first run
                with contextlib.suppress(GuardFailure, ModelError):
                    call.look(first, others, accept)
                    return plan, call
            plan = replace(plan, level=plan.level + 1)
        call.look(self._tensors(self.first))
        return plan, call

    def deviation_of_bf16(self) -> float | None:
        with contextlib.suppress(Unsupported):
            tensors = self._tensors(self.workload.trial(self.first))
            coarse, full = (record(self._in_precision(bf16), tensors, self.state).outputs for bf16 in (True, False))
            return discrepancy(coarse, full)
        return None

    def first_plan(self, bf16: bool, inductor: bool) -> tuple[Plan, CompiledCall | None]:
        """What was asked for, or is known to be good, unless the next best is clearly faster."""
        workload = self.workload
        wanted = Optimizations(True, workload.row_fusion, workload.winograd, triton=True, step=bool(workload.schedule))
        own = possible_on(workload.device, wanted)
        kernels = own.kernels
        usual = Plan(Scope.CALL, optimizations=own)
        candidates = [usual]
        if usual.optimizations.row_fusion:
            candidates.append(without(usual, "row_fusion", "it was slower than torch's ops"))
        candidates.append(Plan(Scope.NOTHING, "the compiled call was slower than the plain one", bf16=bf16))
        if bf16 or inductor:
            asked = replace(
                usual, bf16=bf16, optimizations=Optimizations(inductor=True) if inductor else Optimizations()
            )
            lost = (("inductor", "our own kernels were faster"),) * inductor
            candidates = [asked, replace(usual, dropped=lost)] if kernels else [asked, candidates[-1]]
        if bf16 and not inductor and kernels and not own.row_fusion and cpu_kernels().multiplies_bfloat16():
            candidates = [replace(usual, optimizations=replace(own, bfloat16=True)), asked]

        looked = functools.cache(self.look)
        plan = candidates[0]
        looked(plan)
        trial = self._tensors(workload.trial(self.first))
        if not torch.are_deterministic_algorithms_enabled() and _serves(looked(plan)[1], trial):
            seconds = functools.partial(self._seconds, looked, trial)
            plain = candidates[-1]
            # The steps between need not be compiled unless the plain call wins.
            if len(candidates) <= 2 or first_not_slower([plan, plain], seconds) is plain:
                plan = first_not_slower(candidates, seconds)
        plan, call = looked(plan) if plan.scope is Scope.CALL else (plan, None)
        if call and plan.optimizations.bfloat16:
            return replace(plan, deviation=call.bound[0].deviation), call
        return replace(plan, deviation=self.deviation_of_bf16() if bf16 else None), call

    def _seconds(self, looked: Callable[[Plan], tuple[Plan, CompiledCall]], trial: Any, plan: Plan) -> float:
        """Of one model call on the trial's rows; infinite if it fails."""
        try:
            run = looked(plan)[1] if plan.scope is Scope.CALL else self._in_precision(plan.bf16)
            begin = now(self.workload.device)
            run(*trial)
            return now(self.workload.device) - begin
        except Exception:
            return math.inf
        finally:
            self.state.restore()


def possible_on(device: torch.device, wanted: Optimizations) -> Optimizations:
    """Those of the `wanted` that the device's back end has."""
    if backend(device) == "cpp":
        return replace(wanted, triton=False, step=False)
    triton = wanted.triton and backend(device) == "triton" and device.type != "cpu"
    return Optimizations(outputs_escape=wanted.outputs_escape, triton=triton, step=triton and wanted.step)


def has_symbols(variant: Variant) -> bool:
    return bool(variant.trace.symbols)


def serves_real_batches(variant: Variant) -> bool:
    """For one traced on a few rows or edges. A path that follows their values says little about a real batch's."""
    return has_symbols(variant) and not (variant.branches and variant.mixing)


def _serves(call: CompiledCall, tensors: Any) -> bool:
    """Whether the call's program holds for these inputs. Then the plain call on them has no side effects either."""
    bound = call.bound[0]
    sizes = bound.variant.sizes_of([tensor.shape for tensor in tensors])
    try:
        if sizes is not None and (bound.variant.guarded or bound.program.graph.optimizations.inductor):
            call.run(bound.program, tensors, sizes)
    except Exception:
        return False
    return sizes is not None and call.holds(bound, sizes)


def without(plan: Plan, optimization: str, reason: str) -> Plan:
    optimizations = replace(plan.optimizations, **{optimization: False})
    return replace(plan, optimizations=optimizations, dropped=(*plan.dropped, (optimization, reason)))
