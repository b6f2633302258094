"""Turns a trace into a graph in which nothing is overwritten."""

import contextlib
import operator
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from . import guards
from .emitter import Emitter
from .errors import Unsupported
from .families import family_of
from .internals import aten
from .nodes import Role, is_tensor, meta_of, remove_dead_nodes
from .normal_forms import INDEX_SELECT, NORMAL_FORMS, rows_where
from .pausing import stand_ins
from .sizes import Inexact, Size
from .tracing.schemas import schema_of, written_tensors
from .tracing.trace import INPUT, OUTPUT, PAUSE, WEIGHT, Step, Symbol, TensorMeta, Trace, Value, located
from .views import INVERSES, SCATTERS, View, normal_views, strided_views

_ARITHMETIC = {"add", "sub", "rsub", "mul", "div"}


@dataclass
class _Memory:
    """The present content of a tensor and its views."""

    node: fx.Node
    meta: TensorMeta


@dataclass
class _Alias:
    """A tensor of the trace: some views of a memory."""

    memory: _Memory
    views: Sequence[View]
    meta: TensorMeta
    node: fx.Node
    content: fx.Node  # the memory's node from which `node` was taken


def build_graph(trace: Trace, roles: Sequence[Role], lifted: Collection[int] = ()) -> fx.Graph:
    """The placeholders are the `lifted` floats, by their position; then the inputs, and then the weights."""
    builder = _Builder(trace)
    floats = [
        builder.emit.placeholder(f"float_{position}", Role.WEIGHTS, None) if position in lifted else value
        for position, value in enumerate(trace.floats)
    ]
    for number, (step, args, kwargs, results) in enumerate(trace.calls(floats)):
        builder.emit.location = trace.locations[number]
        if step.op is INPUT:
            builder.define(builder.emit.placeholder(f"input_{number}", roles[number], results[0]), results[0])
        elif step.op is WEIGHT:
            builder.define(builder.emit.placeholder(f"weight_{number}", Role.WEIGHTS, results[0]), results[0])
        elif step.op is PAUSE:
            answers = builder.emit.effect(stand_ins, builder.resolve(args))
            for position, meta in enumerate(results):
                builder.define(builder.emit.item(answers, position, meta), meta)
        elif step.op is OUTPUT:
            builder.emit.graph.output(builder.resolve(args)).meta["role"] = Role.STATE.value
        else:
            builder.add(number, step, args, kwargs, results)
    remove_dead_nodes(builder.emit.graph)
    return builder.emit.graph


class _Builder:
    def __init__(self, trace: Trace) -> None:
        # The symbols that are no input's length, by where they first show.
        self.binds = {place: n for n, place in enumerate(trace.symbols) if trace.steps[place.step].op is not INPUT}
        self.differences = defaultdict(list)  # by step: a symbol, and the two that it follows from
        for symbol, place in enumerate(trace.symbols):
            if place.difference:
                self.differences[place.step].append((symbol, place.difference))
        self.emit = Emitter(set(self.binds.values()))
        self.aliases: list[Any] = []
        self.checked: set[fx.Node] = set()

    def define(self, node: fx.Node, meta: TensorMeta) -> None:
        self.aliases.append(_Alias(_Memory(node, meta), (), meta, node, node))

    def resolve(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self.resolve, value))
        if not isinstance(value, Value):
            return value
        alias = self.aliases[value.number]
        if alias.content is not alias.memory.node:
            alias.content = alias.memory.node
            alias.node = self._through(alias.content, alias.views)[-1]
        return alias.node

    def _metas(self, values: Sequence[Any]) -> list[TensorMeta]:
        """Those of the tensors among an op's arguments, as they were traced."""
        flat = [item for value in values for item in (value if isinstance(value, list) else [value])]
        return [self.aliases[item.number].meta for item in flat if isinstance(item, Value)]

    def _through(self, node: fx.Node, views: Sequence[View]) -> list[fx.Node]:
        nodes = [node]
        for view in views:
            nodes.append(self.emit.view(nodes[-1], view))
        return nodes

    def add(self, number: int, step: Step, args: list[Any], kwargs: dict[str, Any], results: list[Any]) -> None:
        for symbol, operands in self.differences[number]:
            self.emit.bind(symbol, self.emit.effect(operator.sub, [Size(1, (operand,)) for operand in operands]))
        schema = schema_of(step.op)
        if schema.view:
            self._add_views(step.op, args, results)
            self._check_sizes(number, step, [alias.node for alias in self.aliases[-len(results) :]], results)
            return
        sources = self.resolve(args)
        options = {name: self.resolve(value) for name, value in kwargs.items()}
        if written_tensors(step.op, args, kwargs):
            self._write(step.op, self.aliases[args[0].number], sources, options)
            self.aliases.append(self.aliases[args[0].number])
            return
        if results == [None]:  # it can only raise, as an assertion does
            self.aliases.append(self.emit.effect(step.op, sources, None, options))
            return
        single = None if step.packed or not isinstance(results[0], TensorMeta) else results[0]
        nodes = [self._call(step.op, sources, options, single)]
        if nodes[0].target is step.op:
            nodes[0].meta.setdefault("inputs", self._metas([*args, *kwargs.values()]))
        if step.packed:
            metas = [result if isinstance(result, TensorMeta) else None for result in results]
            nodes = [self.emit.item(nodes[0], position, meta) for position, meta in enumerate(metas)]
        self._check_sizes(number, step, nodes, results)
        for node, result in zip(nodes, results, strict=True):
            self.define(node, result)

    def _call(self, op: Any, args: list[Any], kwargs: dict[str, Any], meta: TensorMeta | None) -> fx.Node:
        if op.namespace != "aten":  # nothing is known of a custom operator
            return self.emit.effect(op, args, meta, kwargs)
        name = schema_of(op).name
        if meta is not None and name in NORMAL_FORMS:
            with contextlib.suppress(Inexact):
                if node := NORMAL_FORMS[name](self.emit, meta, *args, **kwargs):
                    return node
        lifted = len(args) == 2 and isinstance(args[1], fx.Node) and not is_tensor(args[1])
        if lifted and name in _ARITHMETIC and not kwargs and meta and meta.dtype in (torch.float32, torch.float64):
            return self.emit.call(getattr(aten, name).Tensor, (args[0], self.emit.scalar(args[1], meta.dtype)), meta)
        return self.emit.call(op, args, meta, kwargs)

    def _add_views(self, op: Any, args: list[Any], results: list[TensorMeta]) -> None:
        source = self.aliases[args[0].number]
        memory = source.memory
        if op is aten.as_strided.default:
            views = strided_views(memory.meta, results[0])
            self.aliases.append(_Alias(memory, views, results[0], self._through(memory.node, views)[-1], memory.node))
            return
        for view, meta in zip(normal_views(op, args, source.meta, results), results, strict=True):
            node = self.emit.view(self.resolve(args[0]), view, meta)
            self.aliases.append(_Alias(memory, [*source.views, view], meta, node, memory.node))

    def _write(self, op: Any, target: _Alias, args: list[Any], kwargs: dict[str, Any]) -> None:
        """`x.op_()` as `x = x.op()`, carried back through the views that lead to `x`."""
        name = schema_of(op).name
        overload = op.__name__.partition(".")[2]
        pure = _PURE_OPS.get(op) or getattr(getattr(aten, name[:-1], None), overload, None)
        if op.namespace != "aten" or not name.endswith("_") or pure is None:
            raise Unsupported(located(f"the model writes to a tensor with an unknown op ({op})", self.emit.location))
        meta = target.meta
        if name[:-1] in _ARITHMETIC or name[:-1] not in NORMAL_FORMS:
            meta = meta._replace(dtype=_result_type(pure, args, kwargs, meta))
        node = self.emit.like(self._call(pure, args, kwargs, meta), target.meta)
        wholes = self._through(target.memory.node, target.views[:-1])
        for view, whole in reversed(list(zip(target.views, wholes, strict=False))):
            if view.op in INVERSES:
                node = self.emit.view(node, INVERSES[view.op](view, meta_of(whole)))
            elif view.op in SCATTERS:
                node = self.emit.replace_part(whole, view, node)
            else:
                raise Unsupported(located(f"the model writes through a view ({view.op})", self.emit.location))
        target.memory.node = node

    def _check_sizes(self, number: int, step: Step, nodes: list[fx.Node], results: list[Any]) -> None:
        """Learn the sizes that first show here, and check all else that depends on values."""
        uncertain = _may_depend_on_values(step.op)
        position = step.first_result
        for node, result in zip(nodes, results, strict=True):
            if not isinstance(result, TensorMeta):
                if result is not None:
                    reason = "the model reads a value on the host, and it varies"
                    self._expect(node, result, self.binds.get(Symbol(position, number)), reason)
                position += type(result) in (int, Size)
                continue
            for axis, size in enumerate(result.shape):
                symbol = self.binds.get(Symbol(position + axis, number))
                if symbol is not None or uncertain:
                    self._expect_length(node, axis, size, symbol, step.op)
            position += len(result.shape)

    def _expect_length(self, node: Any, axis: int, size: Any, symbol: int | None, op: Any) -> None:
        if op is aten.index.Tensor and symbol is None and not _has_mask(node):
            return
        if node.target is INDEX_SELECT:  # the rows themselves may never be made
            if axis != node.args[1]:
                return
            node = node.args[2]
            axis = 0
        if symbol is not None or node.meta["role"]:
            length = self.emit.call(Tensor.size, (node, axis), None)
            self._expect(length, size, symbol, f"the model makes a tensor whose size depends on values ({op})")

    def _expect(self, node: fx.Node, expected: Any, symbol: int | None, reason: str) -> None:
        if symbol is not None:
            self.emit.bind(symbol, node)
        elif node not in self.checked:
            self.emit.effect(guards.check, (node, expected, located(reason, self.emit.location)))
        self.checked.add(node)


# Where the op out of place has another overload's name.
_PURE_OPS = {aten.pow_.Scalar: aten.pow.Tensor_Scalar, aten.pow_.Tensor: aten.pow.Tensor_Tensor}


def _result_type(op: Any, args: list[Any], kwargs: dict[str, Any], target: TensorMeta) -> torch.dtype:
    """An op in place keeps its tensor's type, where the same op out of place may promote it."""
    if torch.Tag.pointwise not in op.tags:
        return target.dtype

    def example(value: Any) -> Any:
        if not isinstance(value, fx.Node | Size):
            return value
        if not is_tensor(value):
            return 1
        return torch.ones([1] * len(meta_of(value).shape), dtype=meta_of(value).dtype, device="cpu")

    return op(*map(example, args), **{name: example(value) for name, value in kwargs.items()}).dtype


def _may_depend_on_values(op: Any) -> bool:
    """Whether the shapes of its results may. Only for the ops that we know is the absence of the tag trusted."""
    return schema_of(op).dynamic or not (schema_of(op).view or family_of(op) or op is aten.repeat.default)


def _has_mask(node: Any) -> bool:
    if node.target is INDEX_SELECT:
        return node.args[2].target is rows_where
    indices = node.args[1] if node.target is aten.index.Tensor else ()
    return any(index and meta_of(index).dtype in (torch.bool, torch.uint8) for index in indices)
