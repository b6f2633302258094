"""Pads structures to a few sizes, so that a few CUDA graphs serve batches of any size."""

import numpy as np
import torch
from torch import Tensor

from ..compiler import Bound
from ..runtime.workload import Outputs
from .shapes import Shape
from .structures import Structures

# There is a pair of dummy atoms for so many real ones. Many edges on few atoms would make scatters wait for each other.
_ATOMS_PER_PAIR = 16


def bucket(size: int) -> int:
    """The next of 0, 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on: at most half as much again."""
    step = 1 << max(0, size.bit_length() - 2)
    return -(-size // step) * step


def can_pad(bound: Bound) -> bool:
    """Whether nothing can pass from a dummy to a real structure, not even a NaN; and the dummies' results come last."""
    variant = bound.variant
    if variant.mixing or bound.program.graph.pools_rows:
        return False
    return all(rows and rows.axis == 0 and rows.outer <= 1 for rows in variant.output_rows)


def padded(structures: Structures) -> Structures:
    """The structures, and then dummies that fill up the buckets. Lists, which no program reads, are not filled up.

    The first dummy has pairs of atoms, and the others a single atom each.
    """
    structures = structures.take(0, len(structures.costs))  # with the edges structure by structure
    real = _sizes(structures)
    count = (1 << real["structures"].bit_length()) - real["structures"]
    edges = np.zeros(count, np.int64)
    edges[0] = bucket(real["edges"]) - real["edges"]
    least_pairs = 1 + real["atoms"] // _ATOMS_PER_PAIR
    atoms = np.ones(count, np.int64)
    atoms[0] = bucket(real["atoms"] + count - 1 + 2 * least_pairs) - real["atoms"] - (count - 1)
    return structures.merge([_dummies(structures, atoms, edges)])


def _dummies(real: Structures, atoms: np.ndarray, edges: np.ndarray) -> Structures:
    """Copies of the first edge, its two atoms and its structure's values, so elements and lengths are real ones."""
    assert real.shape is not None
    device = real.tensors()[0].device
    first = int(real.shape.edges.astype(bool).argmax())
    if real.shape.edges.any():
        ends = real.fields[real.convention.edges][:, 0]
    else:
        ends = torch.zeros(2, dtype=torch.int64, device=device)
    sources = ends.repeat(int(atoms.sum()))[: int(atoms.sum())]
    fields = dict(real.fields)
    for name, kind in real.shape.kinds.items():
        value = fields[name]
        if not isinstance(value, Tensor):
            fields[name] = []
        elif kind == "atom":
            fields[name] = value.index_select(0, sources)
        elif kind == "structure":
            fields[name] = value[first : first + 1].expand(len(atoms), *value.shape[1:])
        elif kind == "cell":
            fields[name] = value[3 * first : 3 * first + 3].repeat(len(atoms), 1)
        elif kind == "edge":
            fields[name] = value[:1].expand(int(edges[0]), *value.shape[1:])
        elif kind == "edges":
            paired_atoms = int(atoms[0]) // 2 * 2
            fields[name] = (torch.arange(2 * int(edges[0]), device=device) % paired_atoms).view(-1, 2).T.to(value.dtype)
    return Structures(real.template, fields, real.convention, cut=Shape(atoms, edges, real.shape.kinds))


def unpadded(outputs: Outputs, bound: Bound, structures: Structures, whole: Structures) -> Outputs:
    """The results for `structures`, from those for `whole`, which is `padded(structures)`."""
    real = _sizes(structures)
    total = _sizes(whole)
    kept = {}
    for (name, value), rows in zip(outputs.items(), bound.variant.output_rows, strict=True):
        assert rows is not None
        kept[name] = value[: len(value) * real[rows.space] // max(1, total[rows.space])]
    return kept


def _sizes(structures: Structures) -> dict[str, int]:
    shape = structures.shape
    assert shape is not None
    return {"structures": len(shape.atoms), "atoms": int(shape.atoms.sum()), "edges": int(shape.edges.sum())}
