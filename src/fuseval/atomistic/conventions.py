"""Where each framework keeps things: a row of data per framework."""

import functools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from . import packages


class Target(NamedTuple):
    per_atom: bool
    width: int  # values per atom or per structure
    label: str  # the target whose label it is compared with


TARGETS = {
    "energy": Target(False, 1, "energy"),
    "forces": Target(True, 3, "forces"),
    "stress": Target(False, 9, "stress"),
    "virials": Target(False, 9, "virials"),
    "dipole": Target(False, 3, "dipole"),
    "polarizability": Target(False, 9, "polarizability"),
    "charges": Target(True, 1, "charges"),
    "magmoms": Target(True, 1, "magmoms"),
    "les_dipole": Target(False, 3, "dipole"),
    "les_charges": Target(True, 1, "charges"),
}
MECHANICAL = "energy", "forces", "stress"  # the targets that nearly all files and ASE calculators have


def register_target(name: str, per_atom: bool = False, width: int = 1) -> None:
    """Add a target of `width` values for each structure, or for each atom. Labels and outputs go by its name."""
    if not re.fullmatch("[a-z][a-z0-9_]*", name) or width < 1:
        raise ValueError(f"the target {name!r} has width {width}; expected a name like 'band_gap', and at least 1.")
    known = TARGETS.setdefault(name, Target(per_atom, width, name))
    if (known.per_atom, known.width) != (per_atom, width):
        raise ValueError(f"the target {name!r} exists, with per_atom={known.per_atom} and width={known.width}.")


def further_targets() -> list[str]:
    """The others that have a name of their own in files. There, virials are read as a stress."""
    return [name for name, row in TARGETS.items() if row.label == name and name not in (*MECHANICAL, "virials")]


def target_list(targets: Sequence[str] | str) -> list[str]:
    targets = [targets] if isinstance(targets, str) else list(dict.fromkeys(targets))
    for target in targets:
        if target not in TARGETS:
            raise ValueError(f"unknown target {target!r}; choose from {', '.join(TARGETS)}, or see register_target.")
    return targets


Keys = str | tuple[str, ...]  # of a tuple, the first that the batch has


@dataclass(frozen=True, eq=False)
class Convention:
    """How to read a framework's batches and outputs. The defaults fit xnn, and a plain dict with its keys.

    Attributes:
        labels, outputs: a target's key in the batch and in the model's output, if it is not the target's name.
        weights: a target's masks and weights, one value per structure. A zero in any means "no label".
            `a.b` is the entry `b` of the dict `a`.
            A target that is not listed has `<target>_mask` and `weight`. That mask, and `forces_mask`, may also have
            a value per atom or per component.
        atom_weights: the same, one value per atom or per component.
        voigt: the order of a six-component stress.
        stress_sign: 1 if a stretched cell has positive stress, as in ASE; else -1.
        unpack: `unpack(batch, model)` turns a batch of any form, such as a tuple, nested dicts, a list of graphs or
            padded arrays, into one dict: flat labels, and whatever `call` needs. The other attributes describe it.
        call: `call(model, batch, targets)` returns a dict of predictions.
        numbers: the atomic numbers' key, or a function of the batch's fields and the model.
        owner, counts: each atom's structure, and each structure's number of atoms. One of them, or `ptr`, is enough.
        geometry: the continuous inputs, which are perturbed to see whether structures affect each other.
        edges: the `(2, edges)` atom indices.
        per_atom, per_edge, per_structure: how fields are cut when batches are split. Others are told
            by their length; where that is ambiguous, the batch stays whole.
        head: each structure's head, as an index into the model's `heads`.
        marks: keys by which a batch is recognised. Of a tuple, those of its first part; of a list, its class's name.
    """

    labels: Mapping[str, str] = field(default_factory=dict)
    outputs: Mapping[str, str] = field(default_factory=dict)
    weights: Mapping[str, tuple[str, ...]] = field(
        default_factory=lambda: {
            "virials": ("virials_mask", "weight"),
            "energy": ("energy_mask", "weight", "energy_weight"),
            "forces": ("forces_mask", "force_mask", "weight", "force_weight", "forces_weight"),
            "stress": ("stress_mask", "weight", "stress_weight"),
        }
    )
    atom_weights: Mapping[str, tuple[str, ...]] = field(default_factory=lambda: {"forces": ("atom_force_weight",)})
    voigt: Sequence[str] = ("xx", "yy", "zz", "yz", "xz", "xy")
    stress_sign: int = 1
    call: Callable[[Any, Any, Sequence[str]], Mapping[str, Any]] | None = None
    numbers: Keys | Callable[[Mapping[str, Any], Any], Tensor] = ("atomic_numbers", "numbers", "z")
    owner: Keys = "batch"
    counts: Keys = ("n_atoms", "num_atoms", "natoms")
    cell: Keys = "cell"
    geometry: Collection[str] = ("pos", "positions")
    edges: str = "edge_index"
    per_atom: Collection[str] = ("pos", "positions", "atomic_numbers", "forces", "charges", "magmoms")
    per_edge: Collection[str] = ("cell_shifts",)
    per_structure: Collection[str] = ("energy", "stress", "cell", "pbc")
    marks: Collection[str] = ()
    head: str = "head"
    unpack: Callable[[Any, Any], Mapping[str, Any]] | None = None

    @functools.cached_property
    def nested_weights(self) -> frozenset[str]:
        return frozenset(key for keys in self.weights.values() for key in keys if "." in key)

    def weights_of(self, target: str) -> tuple[str, ...]:
        further = target not in (*MECHANICAL, "virials")
        return self.weights.get(target, (f"{target}_mask", "weight") if further else ())

    def __post_init__(self) -> None:
        if sorted("".join(sorted(pair)) for pair in self.voigt) != ["xx", "xy", "xz", "yy", "yz", "zz"]:
            raise ValueError(f"voigt is {self.voigt}; expected xx, yy, zz, yz, xz and xy in some order.")
        if self.stress_sign not in (1, -1):
            raise ValueError(f"stress_sign is {self.stress_sign}; expected 1 or -1.")


def find(fields: Mapping[str, Any], keys: Keys) -> str | None:
    """The first of the keys that the batch has."""
    for key in (keys,) if isinstance(keys, str) else keys:
        if key in fields:
            return key
    return None


CONVENTIONS = {
    "mace": Convention(
        weights={name: ("weight", f"{name}_weight") for name in TARGETS},
        call=packages.call_mace,
        numbers=packages.mace_numbers,
        per_atom=("positions", "node_attrs", "forces", "charges", "magmom", "magforces", "density_coefficients"),
        per_edge=("shifts", "unit_shifts"),
        per_structure=("cell", "rcell", "pbc"),
        marks=("node_attrs", "positions", "shifts"),
    ),
    "sevennet": Convention(
        labels={"energy": "total_energy", "forces": "force_of_atoms"},
        outputs={"energy": "inferred_total_energy", "forces": "inferred_force", "stress": "inferred_stress"},
        weights={
            "energy": ("data_weight.energy",),
            "forces": ("data_weight.force",),
            "stress": ("data_weight.stress",),
        },
        voigt=("xx", "yy", "zz", "xy", "yz", "zx"),
        stress_sign=-1,
        cell=("cell_volume", "cell_lattice_vectors"),
        geometry=("edge_vec",),
        per_atom=("x", "node_attr", "atomic_numbers", "pos", "force_of_atoms"),
        per_edge=("edge_vec", "pbc_shift"),
        per_structure=("cell_lattice_vectors",),
        marks=("edge_vec", "cell_volume"),
    ),
    "nequip": Convention(
        labels={"energy": "total_energy", "virials": "virial"},
        outputs={"energy": "total_energy", "virials": "virial"},
        per_atom=("pos", "atomic_numbers", "atom_types", "forces"),
        per_edge=("edge_cell_shift",),
        marks=("atom_types", "pos", "edge_index", "num_atoms"),
    ),
    "schnetpack": Convention(
        unpack=packages.unpack_schnetpack,
        call=packages.call_schnetpack,
        numbers="_atomic_numbers",
        owner="_idx_m",
        counts="_n_atoms",
        cell="_cell",
        geometry=("_positions",),
        per_atom=("_positions", "_atomic_numbers", "forces"),
        per_edge=("_offsets", "_idx_i_local", "_idx_j_local"),
        per_structure=("_idx", "_cell", "_pbc", "energy"),
        marks=("_atomic_numbers", "_idx_m"),
    ),
    "torchmdnet": Convention(
        labels={"energy": "y", "forces": "neg_dy"},
        call=packages.call_torchmdnet,
        per_atom=("z", "pos", "neg_dy"),
        per_structure=("y", "q", "s"),
        marks=("z", "pos", "neg_dy"),
    ),
    "torchani": Convention(
        unpack=packages.unpack_torchani,
        call=packages.call_torchani,
        geometry=(),
        marks=("species", "coordinates", "energies"),
    ),
    "chgnet": Convention(
        unpack=packages.unpack_chgnet, call=packages.call_chgnet, geometry=(), marks=("CrystalGraph",)
    ),
    "matgl": Convention(
        unpack=packages.unpack_matgl,
        call=packages.call_matgl,
        geometry=("graph_frac_coords",),
        edges="graph_edge_index",
        per_edge=("graph_pbc_offset",),
        per_structure=("energy", "stress", "cell", "state"),
        marks=("frac_coords", "pbc_offset"),
    ),
    "orb": Convention(
        unpack=packages.unpack_orb, call=packages.call_orb, geometry=(), marks=("senders", "n_node", "system_features")
    ),
    "xnn": Convention(),
}


def convention_of(given: Convention | str | None, fields: Mapping[str, Any]) -> Convention:
    """The one that was given or named, or else the first that the batch's keys point to."""
    if given is None:
        return next(row for row in CONVENTIONS.values() if all(map(fields.__contains__, row.marks)))
    if not isinstance(given, Convention) and given not in CONVENTIONS:
        raise ValueError(f"unknown convention {given!r}; choose from {', '.join(CONVENTIONS)}, or pass a Convention.")
    return given if isinstance(given, Convention) else CONVENTIONS[given]
