"""Compiles a model's largest modules, and lets the user's Python run around them."""

import contextlib
import math
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..compiler import Bound, LazyInit, ModelError, Optimizations, Snapshot, Unsupported, describe
from ..compiler.errors import strict
from ..compiler.internals import CALL_OVERRIDE, CallOverride, call_with_hooks, is_compiled, is_transformed
from ..compiler.tracing.recorder import active_recorder
from ..compiler.tracing.snapshot import is_literal
from ..ops.nn.row_program import release_saved_registers
from .arguments import device_of, kinds_of
from .cache import entry_for
from .captures import can_capture, is_capturing
from .explanation import Explanation, Section, optimizations_of
from .graphs import REPLAYED
from .isolation import roots_of
from .modes import Modes, runs_as_written
from .module_calls import Signature, TooSmall
from .nests import Flattener, flattened
from .plan import BYTES_PER_LOOK, CALLS_PER_LOOK, MOST_LAYOUTS, SPARE_FAILURES, Scope
from .planner import possible_on


class Terms(NamedTuple):
    """What the modules of one model may use."""

    optimizations: Optimizations
    calls: float = math.inf  # of the model, that are expected in a pass
    graphs: bool = False
    sizes_vary: bool = False  # from call to call, as a potential's do


class Twins:
    """Finds modules of the same classes and shapes, as the layers of a stack are.

    What is refused for the first is refused for all. With equal settings they share their variants too, so that equal
    traces are compiled once. Each is still traced and checked by itself.
    """

    def __init__(self) -> None:
        self._first: dict[Hashable, nn.Module] = {}

    def first_like(self, module: nn.Module, arguments: Sequence[Tensor]) -> nn.Module:
        """Arguments count too: what does not pay on the atoms may pay on the edges."""
        shapes = [tensor.shape for tensor in (*module.parameters(), *module.buffers(), *arguments)]
        return self._first.setdefault((*map(type, module.modules()), *shapes), module)


def _settings(module: nn.Module) -> list[Any]:
    return [value for part in module.modules() for value in vars(part).values() if is_literal(value)]


class ModuleCall(CallOverride):
    """Stands in for a module's call. Where it runs the module as written, the modules inside get their turn."""

    def __init__(self, name: str, module: nn.Module, terms: Terms, sealed: bool, twins: Twins) -> None:
        self.name = name
        self.module = module
        self.terms = terms
        self.twins = twins
        self.thread = threading.get_ident()
        self.as_written: Callable[..., Any] = vars(module).get(CALL_OVERRIDE) or call_with_hooks(module)
        self.state: Snapshot | None = None
        self.signatures: dict[Hashable, Signature] = {}
        self.sealed = sealed  # whether no code of the user's runs after it, and so might read its attributes
        self.compiled_calls = 0
        self.earned = 0.0  # the setbacks that those have repaid
        self.setbacks = 0  # failed runs, and traces after the first
        self.cause: Unsupported | None = None  # of the last setback
        self.used: list[Bound] = []
        self._new_state = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_transformed() or runs_as_written() or active_recorder() or threading.get_ident() != self.thread:
            return self.as_written(*args, **kwargs)
        if not (self.has_given_up or _has_saved_tensor_hooks() or is_capturing()) and self._is_steady():
            try:
                return self._compiled(args, kwargs)
            except Exception as error:  # if it is the model's own, it is raised below
                if strict() and isinstance(error, AssertionError):
                    raise
                self.cause = _without_traceback(error)
                self.setbacks += 1
                if self.has_given_up and type(self.cause) is Unsupported:
                    self._refuse_for_good(self.cause)
        return self.as_written(*args, **kwargs)

    @property
    def has_given_up(self) -> bool:
        return self.setbacks > SPARE_FAILURES + self.earned

    def _is_steady(self) -> bool:
        """Whether to use programs. After a change they are made anew, unless the call before saw a change too."""
        unchanged = self.state is not None and self.state.is_unchanged()
        if unchanged and all(signature.has_same_weights() for signature in self.signatures.values()):
            self._new_state = False
            return True
        restless = self._new_state
        self._new_state = self.state is not None
        self.signatures.clear()
        self.state = Snapshot(self.module)
        return not restless

    def _compiled(self, args: Any, kwargs: dict[str, Any]) -> Any:
        assert self.state is not None
        spec, flattener = flattened((args, tuple(kwargs.items())))
        modes = Modes.current()
        key = spec, modes, *kinds_of(flattener.tensors)
        if key in self.signatures:
            return self._run(self.signatures[key], flattener)
        if len(self.signatures) >= MOST_LAYOUTS or not flattener.tensors:
            raise Unsupported("its arguments are no tensors, or keep changing in kind")
        entry = entry_for(self.module, hash(key))
        first = self.twins.first_like(self.module, flattener.tensors)
        twin = entry_for(first, hash(key))
        if first is not self.module and _settings(first) == _settings(self.module):
            entry.variants = twin.variants
        entry.pays = entry.pays or twin.pays
        if refusal := (twin.refusals | entry.refusals).get(self.state.outline()):
            raise _without_traceback(refusal)
        self.setbacks += bool(self.signatures)
        device = device_of(flattener.tensors)
        optimizations = replace(possible_on(device, self.terms.optimizations), outputs_escape=True)
        graphs = entry.graphs_on(device) if self.terms.graphs and can_capture(device) else None
        try:
            given = spec, flattener, modes
            signature = Signature(self.as_written, *given, self.state, optimizations, entry, self.sealed, graphs)
            entry.pays = entry.pays or torch.are_deterministic_algorithms_enabled()
            if not (entry.pays or signature.pays(flattener.tensors, self.terms.calls, self.terms.sizes_vary)):
                raise Unsupported("it was slower when compiled")
            entry.pays = True
            result = self._run(signature, flattener)
        except Unsupported as error:
            # A module that changes itself may only be setting itself up, so it gets a second chance.
            if not isinstance(error, ModelError | LazyInit) or isinstance(self.cause, LazyInit):
                entry.refusals = {self.state.outline(): _without_traceback(error)}
            raise
        self.signatures[key] = signature
        return result

    def _run(self, signature: Signature, flattener: Flattener) -> Any:
        result = signature(flattener)
        self.used += [bound for bound in signature.witnesses if bound not in self.used]
        self.setbacks += signature.looks - signature.counted
        signature.counted = signature.looks
        self.compiled_calls += 1
        self.earned += max(1 / CALLS_PER_LOOK, sum(tensor.nbytes for tensor in flattener.tensors) / BYTES_PER_LOOK)
        if self.has_given_up:
            self._refuse_for_good(Unsupported("it needs another trace for nearly every call"))
        return result

    def _refuse_for_good(self, cause: Unsupported) -> None:
        """Or each pass would pay for the same traces, and then give up again."""
        self.cause = cause
        for signature in self.signatures.values():
            signature.entry.refusals = {signature.state.outline(): cause}


def _has_saved_tensor_hooks() -> bool:
    """As inside `checkpoint`, which counts on each run saving the same tensors. They can't be disabled while in use."""
    if not torch.is_grad_enabled():
        return False
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


def _without_traceback(error: Exception) -> Unsupported:
    """A traceback holds the call's tensors and the model."""
    return (type(error) if isinstance(error, Unsupported) else ModelError)(describe(error))


class CompiledModules:
    """Inside `with modules.installed():`, calls of the model and of its modules on this thread are compiled.

    `skip` is a module that is already known not to compile. If the model is `sealed`, only our own code runs around
    its call.
    """

    def __init__(self, model: Any, terms: Terms, skip: Any = None, sealed: bool = False) -> None:
        self.winograd = terms.optimizations.winograd
        named = {id(module): (name, module) for root in roots_of(model) for name, module in _candidates("", root)}
        twins = Twins()
        self.calls = [
            ModuleCall(name, part, terms, sealed and part is model, twins)
            for name, part in named.values()
            if part is not skip
        ]

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        before = [vars(call.module).get(CALL_OVERRIDE) for call in self.calls]
        try:
            for call in self.calls:
                vars(call.module)[CALL_OVERRIDE] = call
            yield
        finally:
            for call, override in zip(self.calls, before, strict=True):
                vars(call.module).pop(CALL_OVERRIDE, None)
                if override is not None:
                    vars(call.module)[CALL_OVERRIDE] = override

    def winograd_deviation(self) -> float | None:
        """The largest of the modules that use Winograd's method; None if none does."""
        return max((b.deviation for call in self.calls for b in call.used if b.program.graph.winograd), default=None)

    def section(self, reason: str = "") -> Section:
        section = Section(Scope.NOTHING, reason)
        for call in self.calls:
            name = call.name or type(call.module).__name__
            if call.compiled_calls:
                section = replace(section, scope=Scope.MODULES)
                section.modules.append(name)
                for bound in call.used:
                    section.used.update(optimizations_of(bound))
            if any(signature.replays for signature in call.signatures.values()):
                section.used["graphs"] = REPLAYED
            if call.cause and not isinstance(call.cause, TooSmall) and (call.has_given_up or not call.compiled_calls):
                section.not_compiled[name] = str(call.cause)
        return section

    def explain(self) -> Explanation:
        """Say which modules have been compiled so far, and what kept the others from it."""
        return Explanation.of([self.section()], {}, torch.device("cpu"))


def _candidates(name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """torch's own single layers gain nothing alone. Nothing is put inside code that is compiled or replicated."""
    children = list(module.named_children())
    if children or not type(module).__module__.startswith("torch.nn"):
        yield name, module
    if not (is_compiled(module) or isinstance(module, nn.DataParallel | torch.jit.ScriptModule)):
        for own, child in children:
            yield from _candidates(f"{name}.{own}" if name else own, child)


@contextlib.contextmanager
def accelerated(model: nn.Module, *, graphs: bool = False) -> Iterator[CompiledModules]:
    """Inside the block, `model(...)` and the calls of its modules are compiled, in anyone's loop.

    Optimizer steps, `load_state_dict`, replaced parameters and changed attributes are noticed. Gradients work as
    ever; those with respect to the inputs are compiled too. On exit the model is as it was. The block's value has
    `explain()`. With `graphs`, a GPU replays small calls as CUDA graphs.
    """
    if not roots_of(model):
        raise TypeError(f"accelerated() got a {type(model).__name__}; expected a module, or an object that holds some.")
    modules = CompiledModules(model, Terms(Optimizations(kernels=True, winograd=True, triton=True), graphs=graphs))
    try:
        with modules.installed():
            yield modules
    finally:
        release_saved_registers()
