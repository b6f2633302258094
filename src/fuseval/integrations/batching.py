"""Finds the network inside a package's ASE calculator, and builds its batches with the package's neighbour lists."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from ase import Atoms

from ..atomistic.conventions import CONVENTIONS, Convention
from ..atomistic.elements import atomic_number, element_name
from ..atomistic.packages import unpack_chgnet, unpack_matgl
from ..report.units import GPA
from ..runtime.evaluator import placement

# The engine merges and splits batches where it can. This size suits the models where it can't.
_ATOMS_PER_BATCH = 256
_COPIES: WeakKeyDictionary[Any, tuple[list[Any], Any]] = WeakKeyDictionary()  # kept, as plans belong to a module


class Batching(NamedTuple):
    """`collate([graph(atoms), ...])` is a batch for `model`. `graph` raises for what the model can't take."""

    model: Any
    convention: Convention
    graph: Callable[[Atoms], Any]
    collate: Callable[[list[Any]], Any]
    dtype: torch.dtype  # torch's default while batches are built and run


def in_batches[T](items: Iterable[T], atoms: Callable[[T], int]) -> Iterator[list[T]]:
    batch: list[T] = []
    size = 0
    for item in items:
        batch.append(item)
        size += atoms(item)
        if size >= _ATOMS_PER_BATCH:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def _require_elements(atoms: Atoms, known: Iterable[int]) -> None:
    if unknown := sorted(set(atoms.numbers.tolist()).difference(known)):
        raise ValueError(f"the model does not know {', '.join(map(element_name, unknown))}")


def _class_name(model: Any) -> str:
    """That of a TorchScript module is the name of the class that it was made from."""
    return getattr(model, "original_name", type(model).__name__)


def _converts_units(calculator: Any) -> bool:
    return calculator.energy_units_to_eV != 1 or calculator.length_units_to_A != 1


def _mace(calculator: Any) -> Batching | None:
    from mace.data.neighborhood import get_neighborhood

    model, *committee = calculator.models
    reads_more = hasattr(model, "joint_embedding") or _class_name(model) not in ("MACE", "ScaleShiftMACE")
    if committee or reads_more or _converts_units(calculator):
        return None
    dtype = placement(model)[1]
    elements = np.array(calculator.z_table.zs)

    def graph(atoms: Atoms) -> dict[str, np.ndarray]:
        _require_elements(atoms, calculator.z_table.zs)
        edges, shifts, unit_shifts, cell = get_neighborhood(
            atoms.positions, calculator.r_max, tuple(atoms.pbc), atoms.cell.array.copy()
        )
        return {
            "positions": atoms.positions,
            "node_attrs": atoms.numbers[:, None] == elements,
            "edge_index": edges,
            "shifts": shifts,
            "unit_shifts": unit_shifts,
            "cell": cell,
        }

    def collate(graphs: list[dict[str, np.ndarray]]) -> dict[str, torch.Tensor]:
        counts = [len(one["positions"]) for one in graphs]
        starts = np.cumsum([0, *counts])
        edges = [one["edge_index"] + start for one, start in zip(graphs, starts[:-1], strict=True)]
        indices = {
            "edge_index": np.concatenate(edges, 1),
            "ptr": starts,
            "batch": np.arange(len(graphs)).repeat(counts),
            "head": np.full(len(graphs), calculator.available_heads.index(calculator.head)),
        }
        values = {name: np.concatenate([one[name] for one in graphs]) for name in graphs[0] if name not in indices}
        batch = {name: torch.from_numpy(value).to(dtype) for name, value in values.items()}
        return batch | {name: torch.from_numpy(value).long() for name, value in indices.items()}

    return Batching(model, CONVENTIONS["mace"], graph, collate, dtype)


def _for_batches(model: Any) -> Any:
    """SevenNet's layers have a flag for taking batches. These copies share the weights, and have it set."""
    layers = list(model.children())
    if model not in _COPIES or _COPIES[model][0] != layers:
        replica = copy.copy(model)
        replica._modules = type(model._modules)((name, copy.copy(layer)) for name, layer in model._modules.items())
        replica.set_is_batch_data(True)
        # It would look a modality's name up in Python, which keeps batches from being regrouped.
        replica.eval_modal_map = False
        _COPIES[model] = layers, replica
    return _COPIES[model][1]


def _sevennet(calculator: Any) -> Batching:
    from sevenn.atom_graph_data import AtomGraphData
    from sevenn.train.dataload import unlabeled_atoms_to_graph
    from torch_geometric.data import Batch

    model = _for_batches(calculator.model)

    def graph(atoms: Atoms) -> Any:
        _require_elements(atoms, calculator.type_map)
        fields = unlabeled_atoms_to_graph(atoms, calculator.cutoff)
        fields["cell_volume"] = np.array(atoms.cell.volume or 1.0)  # a molecule's stress is unused, and stays finite
        if calculator.modal:
            fields["modal_type"] = np.array(model.modal_map[calculator.modal])
        return AtomGraphData.from_numpy_dict(fields)

    return Batching(model, CONVENTIONS["sevennet"], graph, Batch.from_data_list, placement(model)[1])


def _nequip(calculator: Any) -> Batching | None:
    from nequip.data import AtomicDataDict

    if _class_name(calculator.model) != "GraphModel" or _converts_units(calculator):
        return None

    def graph(atoms: Atoms) -> Any:
        return AtomicDataDict.to_(calculator.atoms_to_data(atoms), torch.device("cpu"))

    return Batching(calculator.model, CONVENTIONS["nequip"], graph, AtomicDataDict.batched_from_list, torch.float64)


def _call_xnn(model: Any, batch: Any, targets: Sequence[str]) -> Mapping[str, Any]:
    """Its calculator gives the latent charges and dipole of a model that has no others."""
    out = model(batch)
    return {name: out[f"les_{name}"] for name in ("charges", "dipole") if f"les_{name}" in out} | dict(out)


_XNN = dataclasses.replace(CONVENTIONS["xnn"], call=_call_xnn)
_XNN_STATE = {"total_charge": ("total_charge", "charge"), "spin_multiplicity": ("spin_multiplicity", "multiplicity")}


def _xnn(calculator: Any) -> Batching:
    from xnn.common.data import collate, structure_to_graph

    species = getattr(getattr(calculator.model, "model", calculator.model), "species", None)

    def graph(atoms: Atoms) -> Any:
        if species is not None:
            _require_elements(atoms, map(int, species))
        structure = {
            "pos": torch.tensor(atoms.positions),
            "atomic_numbers": atoms.numbers,
            "cell": torch.tensor(atoms.cell.array) if atoms.pbc.any() else None,
            "pbc": atoms.pbc,
        }
        for name, keys in _XNN_STATE.items():
            if values := [atoms.info[key] for key in keys if key in atoms.info]:
                structure[name] = float(values[0])
        if "fragment_charges" in atoms.arrays:
            structure["fragment_charges"] = atoms.arrays["fragment_charges"].astype(float)
        return structure_to_graph(structure, calculator.cutoff)

    def collated(graphs: list[Any]) -> Any:
        batch = collate(graphs)
        batch.compute_dtype = calculator.dtype
        return batch

    return Batching(calculator.model, _XNN, graph, collated, torch.get_default_dtype())


def _chgnet(calculator: Any) -> Batching | None:
    from pymatgen.io.ase import AseAtomsAdaptor

    if not math.isclose(calculator.stress_weight, 1 / GPA, rel_tol=1e-4):
        return None

    def graph(atoms: Atoms) -> Any:
        return calculator.model.graph_converter(AseAtomsAdaptor.get_structure(atoms))

    def collate(graphs: list[Any]) -> dict[str, Any]:
        return unpack_chgnet((graphs, {}), calculator.model)

    return Batching(calculator.model, _unpacked("chgnet"), graph, collate, torch.float32)


def _matgl(calculator: Any) -> Batching | None:
    """Its stress is in eV/Å³ here, whichever unit the calculator gives."""
    from matgl.ext.ase import Atoms2Graph
    from torch_geometric.data import Batch

    if calculator.compute_charge or calculator.state_attr is not None:
        return None
    dtype = placement(calculator.potential)[1]
    converter = Atoms2Graph(calculator.element_types, calculator.cutoff)

    def graph(atoms: Atoms) -> Any:
        _require_elements(atoms, map(atomic_number, calculator.element_types))
        return converter.get_graph(atoms)

    def collate(graphs: list[Any]) -> dict[str, Any]:
        own, lattices, states = zip(*graphs, strict=True)
        batch = Batch.from_data_list(list(own)), torch.cat(lattices), torch.tensor(np.array(states), dtype=dtype)
        return unpack_matgl(batch, calculator.potential)

    return Batching(calculator.potential, _unpacked("matgl"), graph, collate, dtype)


@functools.cache  # plans are kept by convention
def _unpacked(name: str) -> Convention:
    return dataclasses.replace(CONVENTIONS[name], unpack=None)


# By package and class. A subclass may calculate something else, so it runs as it is written.
_CALCULATORS: dict[tuple[str, str], Callable[[Any], Batching | None]] = {
    ("mace", "MACECalculator"): _mace,
    ("sevenn", "SevenNetCalculator"): _sevennet,
    ("nequip", "NequIPCalculator"): _nequip,
    ("xnn", "XNNCalculator"): _xnn,
    ("chgnet", "CHGNetCalculator"): _chgnet,
    ("matgl", "PESCalculator"): _matgl,
}


def batching_of(calculator: Any) -> Batching | None:
    """None for a calculator that has to be given one structure at a time."""
    kind = type(calculator)
    build = _CALCULATORS.get((kind.__module__.partition(".")[0], kind.__name__))
    return None if build is None or "calculate" in vars(calculator) else build(calculator)
