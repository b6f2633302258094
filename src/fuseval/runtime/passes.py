"""One pass: the loop that turns the loader's batches into the model's results."""

import contextlib
import functools
import math
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from ..compiler import Bound, GuardFailure, Optimizations, describe
from ..compiler.agreement import uses_tf32
from ..compiler.errors import strict
from ..ops import backend
from .cache import entry_for
from .chunks import chunks
from .explanation import Explanation, Section
from .modules import CompiledModules, Terms
from .options import Options
from .plan import MOST_LAYOUTS, Plan, Scope, read_ahead
from .planner import Earlier, possible_on, precision
from .randomness import RandomStream, rewinder
from .routes import Route
from .workers import Workers
from .workload import Batch, Outputs, Watch, Workload, concatenated


@dataclass
class Group[B: Batch]:
    """Consecutive batches of the loader that one program serves; or one batch that none does."""

    route: Route[B]
    bound: Bound | None
    batches: list[B]
    outputs: Outputs | None = None  # if they are known already
    results: list[Callable[[], Any]] = field(default_factory=list)  # each waits for one call
    merged: Any = None


class Pass[B: Batch]:
    """`count` is the number of batches, if it is known. A pass that `pauses` hands control to the user between them."""

    def __init__(
        self,
        workload: Workload[B],
        options: Options,
        loading: RandomStream,
        earlier: dict[Hashable, Earlier],
        count: int | None,
        pauses: bool = False,
    ) -> None:
        self.workload = workload
        self.options = options
        self.loading = loading
        self.earlier = earlier  # by layout
        self.count = math.inf if count is None else count
        self.pauses = pauses
        self.workers = Workers()
        self.routes: dict[Hashable, Route[B]] = {}
        self.modules: dict[Route[B], CompiledModules] = {}
        self.seconds = dict.fromkeys(["loading", "checks", "model", "scoring"], 0.0)

    def map(self, batches: Iterator[B], loaded: bool = False) -> Iterator[tuple[B, Outputs]]:
        """Yield the batches in order, perhaps several merged into one, each with the model's results.

        Batches that are `loaded` already come without the loader's code, so its generators need not be switched in.
        """
        running: deque[Group[B]] = deque()
        for group in self._groups(batches, contextlib.nullcontext if loaded else self.loading):
            with self.timed("model"):
                running.append(self._start(group))
            # Workers have the next group to go on with while this thread scores and loads.
            yield from self._drain(running, keep=int(self._is_parallel(group) and not self.pauses))
        yield from self._drain(running, keep=0)

    def _drain(self, running: deque[Group[B]], keep: int) -> Iterator[tuple[B, Outputs]]:
        while len(running) > keep:
            with self.timed("model"):
                done = self._finish(running.popleft())
            with contextlib.nullcontext() if self.pauses else self.timed("scoring"):
                yield from done

    def _groups(self, batches: Iterator[B], loading: Callable[[], Any]) -> Iterator[Group[B]]:
        """The loader runs ahead of the model only where a program serves its batches."""
        pending: B | None = None
        while True:
            if pending is None:
                with self.timed("loading"), loading():
                    pending = next(batches, None)
            if pending is None:
                return
            group = self._group_of(pending)
            pending = None
            if group.bound is not None:
                with self.timed("loading"), loading():
                    pending = self._fill(group, batches)
            yield group

    def is_compiled(self) -> bool:
        """Whether programs have served all batches so far. Then the model has no state, and their order is free."""
        return bool(self.routes) and all(route.call is not None for route in self.routes.values())

    def read_ahead(self) -> float:
        """The bytes of batches that may wait to be merged."""
        return min((read_ahead(route.entry.budget) for route in self.routes.values()), default=0)

    def load[T](self, batches: Iterator[T]) -> T | None:
        with self.timed("loading"), self.loading():
            return next(batches, None)

    def _group_of(self, batch: B) -> Group[B]:
        with self.timed("checks"):
            layout = batch.layout if self.options.tune or self.options.bf16 else None
            if layout not in self.routes and len(self.routes) >= MOST_LAYOUTS:
                layout = None
            outputs = None if layout in self.routes else self._open(layout, batch)
            route = self.routes[layout]
            bound = route.bound_for(batch) if outputs is None else None
            return Group(route, bound, [batch if bound is None else batch.owned()], outputs)

    def _open(self, layout: Hashable, batch: B) -> Outputs | None:
        workload = self.workload
        options = self.options
        machine = workload.device, backend(workload.device), torch.are_deterministic_algorithms_enabled()
        precisions = workload.dtype, uses_tf32(workload.device)
        key = workload.key, precisions, layout, machine, options.tune, options.compile, options.bf16
        route = self.routes[layout] = Route(
            workload, options, entry_for(workload.owner, key), batch, self.earlier.get(layout)
        )
        if layout is not None and not workload.obstacle:
            return route.open(self.count * len(batch.calls()), functools.partial(self._as_written, route, batch))
        if not options.tune:
            route.plan = replace(route.plan, reason="tune=False")
        elif route.entry.plan is None:
            route.step_down(workload.obstacle or batch.why_whole or "the batches keep changing in kind", for_good=False)
        return None

    def _fill(self, group: Group[B], batches: Iterator[B]) -> B | None:
        """Add batches until each worker has a call. Returns the next batch, if it was read and does not belong."""
        route = group.route
        assert group.bound is not None
        wanted: float = route.cost_per_call(group.bound) * (self.workers.count if route.entry.budget is None else 1)
        first = group.batches[0]
        bytes_per_cost = sum(tensor.nbytes for tensor in first.tensors()) / max(1, first.costs.sum())
        wanted = min(wanted, read_ahead(route.entry.budget) / max(bytes_per_cost, 1))
        cost = first.costs.sum()
        calls = len(first.calls())
        while cost < wanted or (not wanted and calls < self.workers.count):
            batch = next(batches, None)
            if batch is None or batch.layout != first.layout or route.bound_for(batch) is not group.bound:
                return batch
            group.batches.append(batch.owned())
            cost += batch.costs.sum()
            calls += len(batch.calls())
        return None

    def _is_parallel(self, group: Group[B]) -> bool:
        if group.bound is None or self.workload.device.type != "cpu" or self.workers.count == 1:
            return False
        if backend() == "triton":  # its interpreter keeps the running kernel in global variables
            return False
        graph = group.bound.program.graph
        return not (graph.custom or graph.optimizations.inductor) and len(group.results) >= self.workers.count

    def _start(self, group: Group[B]) -> Group[B]:
        if group.bound is None:
            return group
        route = group.route
        first, *others = group.batches
        cost = route.cost_per_call(group.bound)
        group.merged = first.merge(others) if others else first
        if cost:
            calls = chunks(group.merged, cost, self.workers.count if self.workload.device.type == "cpu" else 1)
        else:
            calls = [call for batch in group.batches for call in batch.calls()]
        group.results = [functools.partial(self._compiled, route, group.bound, call) for call in calls]
        if self._is_parallel(group):
            route.section.used["workers"] = f"{self.workers.count} threads, each with rows of its own"
            group.results = [self.workers.pool().submit(result).result for result in group.results]
        else:
            self.workers.stop_feeding()
        return group

    def _compiled(self, route: Route[B], bound: Bound, batch: B) -> tuple[Outputs, Sequence[Any]]:
        with torch.inference_mode():
            if outputs := route.replayed(bound, batch):
                return outputs, ()
            return self.workload.compiled(bound, batch, route.first, self.workers.halt)

    def _finish(self, group: Group[B]) -> list[tuple[B, Outputs]]:
        if group.outputs is not None:
            return [(group.batches[0], group.outputs)]
        route = group.route
        outputs = self._collected(group)
        if not route.accepts(group.bound, outputs):
            if route.call is not None:
                return list(self.map(iter(group.batches)))
            outputs = None
        if outputs is None:
            earlier = group.bound and route.before_the_loader
            with earlier.state.reinstated() if earlier else contextlib.nullcontext():
                return [(batch, self._stepped_down(route, batch)) for batch in group.batches]
        assert group.bound is not None
        judged = group.bound.program.graph.winograd and not route.plan.optimizations.bfloat16  # that is coarser yet
        if judged and not self.workload.tolerates(group.merged, outputs, group.bound.deviation):
            if route.plan.optimizations.winograd:
                route.drop_winograd()
            again = (self._start(Group(route, route.bound_for(batch), [batch])) for batch in group.batches)
            return [done for other in again for done in self._finish(other)]
        route.succeeded()
        return [(group.merged, outputs)]

    def _collected(self, group: Group[B]) -> Outputs | None:
        """The program's results; None if there are none that can be trusted."""
        route = group.route
        call = route.call or route.before_the_loader
        if group.bound is None or call is None:
            return None
        try:
            parts, sizes = zip(*(result() for result in group.results), strict=True)
            for one in (one for some in sizes for one in some):
                call.confirm(group.bound, one)
        except Exception as error:  # if it is the model's own, the plain call raises it again
            if strict() and not isinstance(error, GuardFailure | IndexError):
                raise
            if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
                route.halve_memory()
            else:
                route.failed(describe(error), whole_group=self.workload.calls_per_batch > 1)
            return None
        outputs = concatenated(parts)
        # Our kernels, and the analysis of rows, may spread a NaN otherwise than the plain call would.
        finite = all(not value.is_cpu or np.isfinite(value.double().numpy().sum()) for value in outputs.values())
        return outputs if finite else None

    def _stepped_down(self, route: Route[B], batch: B) -> Outputs:
        """The user's own code, with its modules compiled if that is the plan."""
        if route.plan.scope is not Scope.MODULES:
            return self._as_written(route, batch)
        if route not in self.modules:
            kernels = "kernels" not in dict(route.plan.dropped)
            allowed = Optimizations(kernels, winograd=kernels and self.workload.winograd, triton=True)
            calls = self.count * (self.workload.calls_per_batch or math.inf)
            sealed = self.workload.is_sealed(batch)
            optimizations = possible_on(self.workload.device, allowed)
            terms = Terms(optimizations, calls, bool(self.options.graphs), sizes_vary=self.workload.row_fusion)
            self.modules[route] = CompiledModules(self.workload.model, terms, route.skipped_module, sealed)
        modules = self.modules[route]
        if not modules.winograd:
            return self._as_written(route, batch, around=modules.installed)
        rewind = rewinder(self.workload.roots(batch), self.workload.device)
        outputs = self._as_written(route, batch, around=modules.installed)
        deviation = modules.winograd_deviation()
        if deviation is None or self.workload.tolerates(batch, outputs, deviation):
            return outputs
        rewind()
        route.drop_winograd()
        del self.modules[route]
        return self._stepped_down(route, batch)

    def _as_written(
        self, route: Route[B], batch: B, watch: Watch | None = None, around: Callable[[], Any] = contextlib.nullcontext
    ) -> Outputs:
        first, *others = batch.calls()
        self.pause()
        try:
            with around(), precision(self.workload.device, route.plan.bf16):
                parts = [self.workload.plain(first, watch), *map(self.workload.plain, others)]
        finally:
            self.resume()
        return concatenated(parts) if others else parts[0]

    def pause(self) -> None:
        """Before code that no trace covers. It gets all of torch's threads, and may change the model."""
        self.workers.stop_feeding()
        for route in self.routes.values():
            route.before_users_code()

    def resume(self) -> None:
        for route in self.routes.values():
            route.after_users_code()

    @contextlib.contextmanager
    def timed(self, name: str) -> Iterator[None]:
        begin = time.perf_counter()
        before = sum(self.seconds.values())
        try:
            yield
        finally:
            self.seconds[name] += time.perf_counter() - begin - (sum(self.seconds.values()) - before)

    def explanation(self) -> Explanation:
        return Explanation.of(list(map(self._section, self.routes.values())), self.seconds, self.workload.device)

    def _section(self, route: Route[B]) -> Section:
        plan: Plan = route.plan
        section = replace(route.section, scope=plan.scope, reason=plan.reason)
        if route in self.modules:
            own = self.modules[route].section(plan.reason)
            section = replace(own, used=section.used | own.used, unused=section.unused, notes=section.notes)
        section.unused.update(plan.dropped)
        if self.options.bf16:
            measured = (
                "was not measured" if plan.deviation is None else f"is {plan.deviation:.1e} of the model's output"
            )
            used = "bf16" if plan.bf16 else "bf16 in linear layers" if plan.optimizations.bfloat16 else "full"
            section.notes.append(f"Precision: {used}; the deviation of bf16 from full precision {measured}.")
        return section
