"""Traces a call, and leaves the model and the process as they were."""

import contextlib
import gc
import inspect
import random
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...ops.devices import fetched
from ..errors import LazyInit, ModelError, Unsupported
from ..generators import get_state, owns_global_generators, same_state, set_state
from ..internals import sets_attributes, tree_flatten, uncompiled
from .functions import Functions
from .recorder import Recorder, is_writable, raised
from .snapshot import ABSENT, Change, Snapshot
from .trace import INPUT, Trace

# Takes tensors. Returns the tensors of its result, and anything that describes the rest of it.
Function = Callable[..., tuple[Sequence[Tensor], Any]]
Inputs = Sequence[tuple[Tensor, torch.device]]  # a dry run's are on the meta device, and stand for others

_MOST_ATTEMPTS = 4  # TorchScript folds constants in each of its first two runs
_SETS_ATTRIBUTES: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


@dataclass
class Recording:
    """A trace, with what belongs to the one call that it was made from."""

    trace: Trace
    weights: list[Tensor]
    constants: int  # a hash of the floats, and of the tensors that the call made from Python values
    outputs: list[Tensor]
    structure: Any
    differentiates: bool  # whether the call runs a backward pass
    read_weights: list[Tensor]  # those that it reads on the host, so that other values may give another trace
    filled_a_cache: bool  # with a constant, so that the next call does less
    scratch: list[str]  # attributes in which the call leaves tensors that it never reads
    literals: list[Tensor]  # those of the weights that the call made from Python values


def record(function: Function, inputs: Sequence[Tensor], state: Snapshot) -> Recording:
    """Trace `function(*inputs)`, or raise `Unsupported`. `state` is a present snapshot of all that it can reach."""
    values = [(value.detach().contiguous(), value.device) for value in inputs]
    for _ in range(_MOST_ATTEMPTS):
        recording = _record(function, values, state, None)
        if not recording.filled_a_cache:
            break
    return recording


def dry_run(function: Function, expected: Trace, like: Recording, state: Snapshot) -> bool:
    """Whether `function`, at the sizes of `expected`, gives that trace and uses the weights and floats of `like`."""
    inputs = []
    for step, _, _, results in expected.calls(expected.floats):
        if step.op is not INPUT:
            break
        inputs.append((torch.empty(results[0].shape, dtype=results[0].dtype, device="meta"), results[0].device))
    try:
        got = _record(function, inputs, state, expected)
    except Unsupported:
        return False
    return _is_same(got, expected, like)


def _is_same(got: Recording, trace: Trace, like: Recording) -> bool:
    return got.trace.steps == trace.steps and got.trace.integers == trace.integers and same_constants(got, like)


def same_constants(a: Recording, b: Recording) -> bool:
    """Whether two calls use the same weights and floats, and wrap their results alike."""
    if a.constants != b.constants or a.structure != b.structure or len(a.weights) != len(b.weights):
        return False
    return all(x is y or torch.equal(x, y) for x, y in zip(a.weights, b.weights, strict=True))


def _record(
    function: Function, inputs: Inputs, state: Snapshot, expected: Trace | None, memos: bool = True
) -> Recording:
    """With `memos`, the call may note things by its sizes, if it then does the same with those notes as without."""
    for module in state.scripted:
        if module not in _SETS_ATTRIBUTES:
            _SETS_ATTRIBUTES[module] = sets_attributes(module)
        if _SETS_ATTRIBUTES[module]:
            raise Unsupported("a TorchScript module assigns to its attributes, where that can't be watched")
    recorder = Recorder(expected)
    functions = Functions(recorder)
    with without_collections(), _no_draws(), uncompiled():
        try:
            outputs, structure = _run_recorded(function, inputs, functions)
            read = functions.touched.union(map(id, recorder.weights))
            noted, scratch, kept = _sorted_changes(state, inputs if memos else None, read)
            with_notes = state.retaken() if noted else None
        finally:
            state.restore()
            survivors = recorder.release()
    if kept:
        raise LazyInit(f"the model keeps state between calls ({kept[0]})")
    if any(survivors):
        raise Unsupported("the model keeps a tensor that depends on its input, in a place that can't be watched")
    literals = [value.reshape(-1).view(torch.uint8).numpy().tobytes() for value in fetched(recorder.literals)]
    constants = hash((np.array(recorder.trace.floats).tobytes(), *literals))
    recording = Recording(
        trace=recorder.trace,
        weights=recorder.weights,
        constants=constants,
        outputs=outputs,
        structure=structure,
        differentiates=recorder.differentiates,
        read_weights=[weight for weight in recorder.weights if id(weight) in recorder.read_ids],
        filled_a_cache=bool(survivors),
        scratch=scratch,
        literals=recorder.literals,
    )
    if with_notes:
        with with_notes.reinstated():
            again = _record(function, inputs, Snapshot(*state.roots), expected, memos=False)
        if not _is_same(again, recording.trace, recording):
            raise LazyInit(f"the model keeps state between calls ({noted[0]})")
    return recording


def _run_recorded(function: Function, inputs: Inputs, functions: Functions) -> tuple[list[Tensor], Any]:
    recorder = functions.recorder
    try:
        traced = [recorder.add_input(value, device) for value, device in inputs]
        # A GPU's backward pass has a thread of its own, which would hold traced tensors a moment too long.
        with functions, recorder, torch.autograd.set_multithreading_enabled(False):
            outputs, structure = function(*traced)
        result = recorder.add_outputs(outputs), structure
    except Exception as error:
        recorder.refusal = recorder.refusal or raised(error, recorder.location)
    if recorder.refusal:
        kind, reason = recorder.refusal
        raise kind(reason)
    return result


def _sorted_changes(state: Snapshot, inputs: Inputs | None, read: set[int]) -> tuple[list[str], list[str], list[str]]:
    """The names of what a call has changed: notes by the sizes of its `inputs`, scratch, and state that it keeps."""
    noted: list[str] = []
    scratch: list[str] = []
    kept: list[str] = []
    for change in state.changes():
        if inputs is not None and _is_memo(change, inputs):
            noted.append(change.name)
        else:
            (scratch if _is_scratch(change, read) else kept).append(change.name)
    return noted, scratch, kept


def _is_memo(change: Change, inputs: Inputs) -> bool:
    """Whether a dict has gained a plain function; or no tensor, under a key that holds the length of an input."""
    if change.old is not ABSENT or any(isinstance(value, Tensor) for value in tree_flatten(change.new)[0]):
        return False
    if isinstance(change.key, tuple) and inspect.isroutine(change.new) and not getattr(change.new, "__closure__", None):
        return True
    lengths = {str(len(value)) for value, _ in inputs if value.dim()}
    parts = [part for part in tree_flatten(change.key)[0] if isinstance(part, int | str | torch.Size)]
    return not lengths.isdisjoint(re.findall(r"\d+", repr(parts)))


def _is_scratch(change: Change, read: set[int]) -> bool:
    """Whether tensors were replaced by ones that the call made, without its having looked at the old ones."""
    old, old_nest = tree_flatten(change.old)
    new, new_nest = tree_flatten(change.new)
    if old_nest != new_nest:
        return False
    replaced = [(before, after) for before, after in zip(old, new, strict=True) if before is not after]
    unread = all(isinstance(before, Tensor) and id(before) not in read for before, _ in replaced)
    return bool(replaced) and unread and all(is_writable(after) for _, after in replaced)


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """Keep what is allocated inside in the youngest generation. Collecting the oldest can take half a second."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


@contextlib.contextmanager
def _no_draws() -> Iterator[None]:
    """Draws from Python and NumPy are no ops, but they show in the generators."""
    before = [(generator, get_state(generator)) for generator in (random, np.random)]
    try:
        yield
    finally:
        moved = [(generator, state) for generator, state in before if not same_state(get_state(generator), state)]
        for generator, state in moved if owns_global_generators() else ():
            set_state(generator, state)
    if moved and not owns_global_generators():
        raise ModelError(f"the model or another thread draws random numbers ({moved[0][0].__name__})")
    if moved:
        raise Unsupported(f"the model draws random numbers ({moved[0][0].__name__})")
