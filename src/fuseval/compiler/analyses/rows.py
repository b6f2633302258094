"""Shows that a call treats each row by itself, so that rows can be grouped in any way.

Each tensor gets its `Rows`, by one rule for each family of ops. A tensor that has `Rows` holds, in each row, what
that row's own sample or structure would give alone. Whatever no rule covers counts as mixing rows.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from .. import guards
from ..emitter import FULL
from ..families import Family, family_of
from ..nodes import arguments_of, is_tensor, meta_of, name_of, shape_of
from ..normal_forms import from_the_start
from ..pausing import stand_ins
from ..sizes import Dim, Inexact, Size, is_static, product, quotient, row_axis
from ..tracing.trace import located
from ..views import EXPAND, PERMUTE, RESHAPE, SELECT, SLICE

MOST_ROWS = 1 << 24  # that are regrouped into one call. A model may take an index through float32


@dataclass(frozen=True)
class Rows:
    """Where a tensor has its rows. `axis` is laid out as `(outer, rows, inner)`."""

    space: str  # "samples"; or "structures", "atoms" or "edges"
    axis: int = 0
    outer: int = 1  # 0 for a constant, which fits any layout
    points_to: str | None = None  # its values are numbers of rows in that space, and so change with the grouping
    uniform: bool = False  # all rows are the same, as those of the time are
    counts: str | None = None  # its values count each row's share of that space
    starts: str | None = None  # it has one row more, and its values are where each row's share of that space starts


@dataclass(frozen=True)
class Pooled:
    """A reduction over all rows. It may only be checked, in a way that then holds for any part of them."""

    how: str  # "all", "any", "max", "min", or "other"
    origin: fx.Node
    value: Dim | None = None  # if it is known to be a number of rows, as the sum of the counts of atoms is


Fact = Rows | Pooled | None  # None: it does not depend on the rows


class _Mixes(Exception):
    """The node may carry something from one sample or structure to another."""


def _require(condition: Any) -> None:
    if not condition:
        raise _Mixes


def mixing(graph: fx.Graph, inputs: Sequence[Rows | None]) -> str | None:
    """Why rows can't be shown to be independent; None if they are. Each node with rows gets `meta["rows"]`."""
    analysis = _Analysis()
    placeholders = [node for node in graph.nodes if node.op == "placeholder" and node.name.startswith("input")]
    for node, rows in zip(placeholders, inputs, strict=True):
        size = shape_of(node)[rows.axis] if rows else None
        if rows is None and is_static(shape_of(node)):  # the same for all rows
            continue
        if rows is None or not isinstance(size, Size) or len(size.symbols) != 1:
            if node.users and size != 0:
                return "the trace holds for one size of batch only"
            continue
        analysis.facts[node] = node.meta["rows"] = rows
        if analysis.spaces.setdefault(size.symbols[0], rows.space) != rows.space:
            return "the traced sizes don't tell the row axes apart"
    for node in graph.nodes:
        try:
            if node.op == "call_function":
                analysis.facts[node] = analysis.visit(node)
                if isinstance(analysis.facts[node], Rows):
                    node.meta["rows"] = analysis.facts[node]
            elif node.op == "output":
                _require(all(_is_plain(analysis.facts.get(result)) for result in node.all_input_nodes))
        except (_Mixes, Inexact):
            pooled = (fact.origin for n in node.all_input_nodes if isinstance(fact := analysis.facts.get(n), Pooled))
            cause = next(pooled, node)
            what = "a result" if cause.op == "output" else name_of(cause)
            return located(f"the model may mix rows ({what})", cause.meta.get("location"))
    return None


def _is_plain(fact: Fact) -> bool:
    """Whether it has rows, with values that are the same in any grouping."""
    return isinstance(fact, Rows) and not (fact.points_to or fact.starts)


def _axes(value: Any, rank: int) -> list[int]:
    """No axis named means all of them."""
    axes = [value] if isinstance(value, int) else value or range(rank)
    return [axis % max(rank, 1) for axis in axes]


class _Analysis:
    def __init__(self) -> None:
        self.facts: dict[Any, Any] = {}
        self.spaces: dict[int, str] = {}  # by symbol

    def space_of(self, size: Any) -> str:
        _require(isinstance(size, Size) and size.symbols[0] in self.spaces)
        return self.spaces[size.symbols[0]]

    def rows_in(self, space: str) -> Size:
        symbols = tuple(symbol for symbol, own in self.spaces.items() if own == space)
        _require(len(symbols) == 1)
        return Size(1, symbols)

    def visit(self, node: fx.Node) -> Fact:
        facts = [fact for source in node.all_input_nodes if (fact := self.facts.get(source))]
        sized = any(isinstance(value, Size) for value in (*node.args, *node.kwargs.values()))
        if node.target is guards.check:
            self._check(node)
            return None
        if node.target is stand_ins:
            return None
        _require(not node.meta.get("effect"))
        if not (facts or sized) and is_static(shape_of(node)):
            return None
        if any(isinstance(fact, Pooled) for fact in facts):
            return self._of_pooled(node, facts)
        if any(fact.starts for fact in facts):
            return self._of_starts(node)
        rule = _BY_TARGET.get(node.target) or _BY_NAME.get(name_of(node))
        if rule is None:
            # A size as a number, as in `x / len(x)`, differs between groupings. Group norm is told its batch size.
            _require(not sized or name_of(node) == "native_group_norm")
            rule = _BY_FAMILY.get(family_of(node.target))
        _require(rule)
        return rule(self, node)  # type: ignore[misc]

    def result(self, node: fx.Node, like: Rows, axis: int | None = None, **changes: Any) -> Rows:
        """`like`, on the row axis of the node's result; which must be `axis`, if that is given."""
        if is_tensor(node):
            own = row_axis(shape_of(node))
            _require(own is not None and axis in (None, own) and self.space_of(shape_of(node)[own]) == like.space)
            axis = own
        return replace(like, axis=like.axis if axis is None else axis, counts=None, **changes)

    def joined(self, sources: Sequence[Any], rank: int, indices: bool = False) -> Rows:
        """The rows that tensors have in common, once they are broadcast to `rank` axes."""
        all_rows = [(rows, rank - len(shape_of(x))) for x in sources if is_tensor(x) and (rows := self.facts.get(x))]
        _require(len({(rows.space, rows.axis + shift) for rows, shift in all_rows}) == 1)
        _require(len({rows.outer for rows, _ in all_rows} - {0}) <= 1)
        _require(indices or not any(rows.points_to for rows, _ in all_rows))
        first, shift = all_rows[0]
        outer = max(rows.outer for rows, _ in all_rows)
        return Rows(first.space, first.axis + shift, outer, uniform=all(rows.uniform for rows, _ in all_rows))

    def _check(self, node: Any) -> None:
        fact = self.facts.get(node.args[0])
        expected = node.args[1]
        if isinstance(fact, Pooled) and fact.value is not None:
            _require(expected == fact.value)
        elif fact is not None:
            _require(isinstance(expected, bool) and (fact.how, expected) in (("all", True), ("any", False)))

    def _of_pooled(self, node: fx.Node, facts: list[Any]) -> Fact:
        name = name_of(node)
        fact = next(fact for fact in facts if isinstance(fact, Pooled))
        if name == "mul" and node.args[1] == 0:  # `x.sum() * 0` ties a value into autograd's graph
            _require(is_static(shape_of(node)))
            return None
        _require(all(isinstance(other, Pooled) for other in facts) and is_static(shape_of(node)))
        if node.target is RESHAPE or name == "_local_scalar_dense":
            return fact
        alone = len(facts) == 1 and self.facts.get(node.args[0]) is fact
        if alone and fact.value is not None and name == "add" and type(node.args[1]) is int and not node.kwargs:
            return replace(fact, value=fact.value + node.args[1])
        sized = any(isinstance(value, Size) for value in node.args)
        return Pooled(_POOLED.get((fact.how, name), "other") if alone and not sized else "other", fact.origin)

    def _of_starts(self, node: Any) -> Fact:
        """`ptr[1:] - ptr[:-1]` counts each structure's atoms."""
        rows = self.facts[node.all_input_nodes[0]]
        if node.target is SELECT and node.args[0].op == "placeholder" and node.args[2] == -1:
            return Pooled("other", node, self.rows_in(rows.starts))
        if node.target is SLICE and node.args[0].op == "placeholder":
            return self.result(node, rows, 0)
        _require(name_of(node) == "sub" and not node.kwargs and all(map(is_tensor, node.args)))
        _require([x.args[2:3] for x in node.args] == [(1,), (0,)] and node.args[0].args[0] is node.args[1].args[0])
        return Rows(rows.space, counts=rows.starts)

    def _full(self, node: Any) -> Rows:
        axis = row_axis(shape_of(node))
        _require(axis is not None and not isinstance(node.args[1], Size))
        return Rows(self.space_of(shape_of(node)[axis]), axis, outer=0, uniform=True)  # type: ignore[index, arg-type]

    def _arange(self, node: fx.Node) -> Rows:
        given = arguments_of(node)
        (size,) = shape_of(node)
        _require(given.get("start", 0) == 0 and given.get("step", 1) == 1 and given["end"] == size)
        space = self.space_of(size)
        _require(size == Size(1, size.symbols) and meta_of(node).dtype == torch.int64)
        return Rows(space, points_to=space)

    def _expand(self, node: Any) -> Rows:
        source = self.facts.get(node.args[0])
        if source is None:
            return self._full(node)
        return self.result(node, source, source.axis + len(shape_of(node)) - len(shape_of(node.args[0])))

    def _repeat(self, node: Any) -> Rows:
        source = self.facts.get(node.args[0])
        if source is None:
            axis = self._full(node).axis
            _require(node.args[1][axis] == shape_of(node)[axis])
            return self._full(node)
        rows = self._expand(node)
        _require(isinstance(node.args[1][rows.axis], int))
        return replace(rows, outer=rows.outer * node.args[1][rows.axis])

    def _reshape(self, node: Any) -> Rows:
        source: Any = self.facts.get(node.args[0])
        axis = row_axis(shape_of(node))
        _require(source and axis is not None)
        before = product(shape_of(node.args[0])[: source.axis]) * (source.outer or 1)
        outer = quotient(before, product(shape_of(node)[:axis]))
        quotient(shape_of(node)[axis], outer)  # type: ignore[index]
        return replace(self.result(node, source, outer=outer), counts=source.counts)

    def _permute(self, node: Any) -> Rows:
        return self.result(node, self.facts[node.args[0]])

    def _part(self, node: Any) -> Fact:
        source: Any = self.facts.get(node.args[0])
        _require(source and not any(isinstance(value, Size) for value in node.args))
        if node.args[1] != source.axis:
            return self.result(node, source)
        is_owner = node.args[0].op == "placeholder" and (source.space, source.points_to) == ("atoms", "structures")
        if is_owner and node.target is SELECT and node.args[2] == -1:
            return self._last_structure(node)
        # Any row of the time will do, but only the first and the last are sure to exist.
        first_or_last = node.args[2] in (0, -1) and (node.target is SELECT or shape_of(node)[source.axis] == 1)
        _require(source.uniform and first_or_last)
        return None

    def _last_structure(self, node: fx.Node) -> Pooled:
        """The atoms come structure by structure, and each structure has one."""
        return Pooled("other", node, replace(self.rows_in("structures"), offset=-1))

    def _pointwise(self, node: fx.Node) -> Rows:
        name = name_of(node)
        sources = node.all_input_nodes
        targets = [getattr(self.facts.get(source), "points_to", None) for source in sources]
        if name == "_to_copy" and meta_of(node).dtype in (torch.int64, torch.int32):
            return replace(self.result(node, self.facts[sources[0]]), counts=self.facts[sources[0]].counts)
        if name == "_to_copy" and targets[0] and meta_of(node).dtype in (torch.float32, torch.float64):
            return self.result(node, self.facts[sources[0]])  # exact up to `MOST_ROWS`
        _require(name != "bucketize" or not self.facts.get(node.args[1]))
        # Two rows of one structure keep their order in any grouping.
        compared = name in ("eq", "ne", "lt", "le", "gt", "ge") and targets == [targets[0]] * 2
        rows = self.joined(sources, len(shape_of(node)), indices=compared)
        return self.result(node, rows, rows.axis)

    def _along(self, node: Any) -> Fact:
        name = name_of(node)
        given = arguments_of(node)
        sources = [source for source in node.all_input_nodes if shape_of(source) != (0,)]
        rank = max(len(shape_of(source)) for source in sources)
        if name in ("max", "min") and "other" in given:
            return self._pointwise(node)
        if name == "select_scatter":
            return self._select_scatter(node)
        _require(not any(isinstance(size, Size) for size in given.get("shifts", ())))
        targets = {getattr(self.facts.get(source), "points_to", None) for source in sources}
        moves = name in ("cat", "stack", "flip", "roll") and len(targets) == 1
        rows = self.joined(sources, rank, indices=moves or name == "max")
        axes = _axes(given.get("dim", given.get("dims", given.get("dimension"))), rank + (name == "stack"))
        if name == "stack" or rows.axis not in axes:
            _require(name != "max" or targets == {None})
            rows = self.result(node, rows, points_to=targets.pop() if moves else None)
            return rows if is_tensor(node) else replace(rows, axis=-1)
        if name == "cat":  # each part keeps its rows, as when edges are joined with their reverses
            _require(rows.outer and len({shape_of(source)[rows.axis] for source in node.args[0]}) == 1)
            return self.result(node, rows, outer=rows.outer * len(node.args[0]), points_to=targets.pop())
        _require(is_tensor(node) and is_static(shape_of(node)))
        how = name.removeprefix("a") if name in ("amax", "amin") else name
        if rows.uniform and how in ("max", "min", "all", "any", "mean"):
            return None
        source = self.facts[sources[0]]
        whole = product(shape_of(node)) == 1
        if whole and how == "sum" and source.counts:
            return Pooled("other", node, self.rows_in(source.counts))
        if whole and how == "max" and (source.space, source.points_to) == ("atoms", "structures"):
            return self._last_structure(node)
        return Pooled(how if whole and not source.points_to else "other", node)

    def _select_scatter(self, node: Any) -> Rows:
        whole: Any = self.facts.get(node.args[0])
        part: Any = self.facts.get(node.args[1])
        _require(whole and part and node.args[2] != whole.axis and _is_plain(whole) and _is_plain(part))
        _require(len({whole.outer, part.outer} - {0}) <= 1)
        return self.result(node, whole, outer=max(whole.outer, part.outer), uniform=whole.uniform and part.uniform)

    def _trailing(self, node: fx.Node) -> Rows:
        name = name_of(node)
        given = arguments_of(node)
        rank = len(shape_of(node.args[0]))
        with_rows = [source for source in node.all_input_nodes if self.facts.get(source)]
        _require(all(len(shape_of(source)) == rank for source in with_rows) and not given.get("training"))
        lists = [value for value in given.values() if isinstance(value, list)]
        _require(all(map(is_static, lists)))
        rows = self.joined(with_rows, rank)
        own_axes = len(given["pad"]) // 2 if "pad" in given else len(given.get("normalized_shape", ())) or None
        if own_axes is None:
            least = 1 if name == "diag_embed" or "batch_norm" in name or "group_norm" in name else 2
            _require(rows.axis == 0 and rank > least and not self.facts.get(given.get("weight")))
        else:
            _require(rows.axis < rank - own_axes)
        return self.result(node, rows, rows.axis)

    def _product(self, node: Any) -> Rows:
        *added, left, right = node.args
        rank = len(shape_of(node))
        _require(is_static(shape_of(left)[-1:]))
        matrices = [left, right] if len(shape_of(right)) > 1 else [left]
        rows = self.joined(matrices, len(shape_of(left)))
        for term in added:
            if other := self.facts.get(term):
                _require(_is_plain(other) and other.axis + rank - len(shape_of(term)) == rows.axis)
                _require(rows.outer and other.outer in (0, rows.outer))
                rows = replace(rows, uniform=rows.uniform and other.uniform)
        return self.result(node, rows, rows.axis)

    def _item(self, node: Any) -> Fact:
        """One of an op's several results. Those of a layer that have no rows, such as statistics, go unused."""
        if node.args[0].target is stand_ins:  # each answer at a pause is cut as the tensor that it answers
            handed: Any = self.facts.get(node.args[0].args[0][node.args[1]])
            _require(_is_plain(handed) and handed.outer)
            return self.result(node, handed, handed.axis, uniform=False)
        source = self.facts[node.args[0]]
        return self.result(node, source, None if source.axis < 0 else source.axis)

    def _indexed(self, node: Any) -> tuple[Rows | None, list[tuple[int, fx.Node]]]:
        """The rows of a gather's or a scatter's table, and its indices by axis; each may point into no other axis."""
        given = arguments_of(node)
        table = self.facts.get(node.args[0])
        if "indices" in given:
            indices = [(axis, index) for axis, index in enumerate(given["indices"]) if index is not None]
        else:
            indices = [(given["dim"] % max(len(shape_of(node.args[0])), 1), given["index"])]
        for axis, index in indices:
            _require(meta_of(index).dtype in (torch.int64, torch.int32))
            into_rows = table is not None and axis == table.axis
            _require(getattr(self.facts.get(index), "points_to", None) == (table.space if into_rows else None))  # type: ignore[union-attr]
            _require(not into_rows or shape_of(node.args[0])[axis].factor == 1)
        return table, indices

    def _picked(self, node: Any, table: Rows | None, indices: list[tuple[int, fx.Node]]) -> Rows:
        """The rows of the values that are read or written."""
        tensors = [index for _, index in indices]
        if table is None or any(axis == table.axis for axis, _ in indices):
            return self.joined(tensors, max(len(shape_of(index)) for index in tensors), indices=True)
        if name_of(node).startswith(("gather", "scatter")):  # their index has a value for each point
            return self.joined([node.args[0], *tensors], len(shape_of(node)))
        _require(not any(map(self.facts.get, tensors)))
        return table

    def _gather(self, node: Any) -> Rows:
        table, indices = self._indexed(node)
        rows = self._picked(node, table, indices)
        # Along its other axes `gather` reads by position, so a table without rows must be indexed along theirs.
        _require(name_of(node) != "gather" or rows.axis == indices[0][0] or (table and table.axis == rows.axis))
        uniform = rows.uniform and (table is None or table.uniform)
        return self.result(node, rows, points_to=table and table.points_to, uniform=uniform)

    def _scatter(self, node: Any) -> Rows:
        given = arguments_of(node)
        table, indices = self._indexed(node)
        _require(table is not None and _is_plain(table))
        assert table is not None
        rows = self._picked(node, table, indices)
        values = next((given[name] for name in ("source", "src", "values") if name in given), None)
        _require(not name_of(node).startswith("scatter") or rows.axis == table.axis)
        if (own := self.facts.get(values)) is not None:
            _require(_is_plain(own) and own.space == rows.space and len({own.outer, rows.outer} - {0}) <= 1)
        into_rows = any(axis == table.axis for axis, _ in indices)
        outer = 1 if into_rows else max(rows.outer, own.outer if own else 0)
        return self.result(node, table, outer=outer, uniform=False)

    def _from_the_start(self, node: Any) -> Rows:
        rows: Any = self.facts.get(node.args[0])
        _require(rows and (rows.points_to or isinstance(node.args[1], int)))
        return rows

    def _bincount(self, node: Any) -> Rows:
        index: Any = self.facts.get(node.args[0])
        _require(index and index.points_to and len(node.all_input_nodes) == 1)
        whole = index.outer == 1 and index.points_to == "structures"
        # Its length is that of the rows if it is told so, or if the last row is sure to be counted.
        _require(whole or arguments_of(node)["minlength"] == shape_of(node)[0])
        return replace(self.result(node, Rows(index.points_to)), counts=index.space if whole else None)

    def _repeat_interleave(self, node: Any) -> Rows:
        counts: Any = self.facts.get(node.args[0])
        _require(counts and counts.counts)
        return self.result(node, Rows(counts.counts, points_to=counts.space))

    def _same_rows(self, node: Any) -> Rows:
        source = self.facts[node.args[0]]
        return self.result(node, source, source.axis)


# How a pooled value turns into another.
_POOLED = {
    **{("max", name): "all" for name in ("lt", "le")},
    **{("max", name): "any" for name in ("gt", "ge")},
    **{("min", name): "all" for name in ("gt", "ge")},
    **{("min", name): "any" for name in ("lt", "le")},
    **{("any", name): "all" for name in ("logical_not", "bitwise_not")},
    **{("all", name): "any" for name in ("logical_not", "bitwise_not")},
}
_Rule = Callable[[_Analysis, Any], Fact]
_BY_TARGET: dict[Any, _Rule] = {
    FULL: _Analysis._full,
    EXPAND: _Analysis._expand,
    RESHAPE: _Analysis._reshape,
    PERMUTE: _Analysis._permute,
    SLICE: _Analysis._part,
    SELECT: _Analysis._part,
    operator.getitem: _Analysis._item,
    from_the_start: _Analysis._from_the_start,
    Tensor.size: lambda analysis, node: None,  # it is only checked, and the op that made the tensor has its rule
}
_BY_NAME: dict[str, _Rule] = {
    "arange": _Analysis._arange,
    "repeat": _Analysis._repeat,
    "bincount": _Analysis._bincount,
    "repeat_interleave": _Analysis._repeat_interleave,
    "view_as_real": _Analysis._same_rows,
    "view_as_complex": _Analysis._same_rows,
    "diagonal": _Analysis._permute,
    "diagonal_backward": _Analysis._permute,
}
_BY_FAMILY: dict[Family | None, _Rule] = {
    Family.POINTWISE: _Analysis._pointwise,
    Family.ALONG: _Analysis._along,
    Family.TRAILING: _Analysis._trailing,
    Family.PRODUCT: _Analysis._product,
    Family.GATHER: _Analysis._gather,
    Family.SCATTER: _Analysis._scatter,
}
