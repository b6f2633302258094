"""How other packages' models are called, and their batches unpacked, where a table of keys can't say it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..compiler.internals import unwrap
from ..report.units import GPA
from ..runtime.loading import delivered
from .elements import atomic_number

_OF_GRAPH = "graph_"  # before the names of a MatGL graph's tensors


def moved(value: Any, device: torch.device) -> Any:
    """Tensors and graphs on `device`, through lists, tuples and dicts."""
    if type(value) in (list, tuple):
        return type(value)(moved(part, device) for part in value)
    if type(value) is dict:
        return {name: moved(part, device) for name, part in value.items()}
    value = value.clone() if hasattr(value, "clone") else value
    return value.to(device) if hasattr(value, "to") else value


def call_mace(model: Any, batch: Any, targets: Sequence[str]) -> Any:
    strained = "stress" in targets or "virials" in targets
    batch = batch if isinstance(batch, Mapping) else batch.to_dict()
    return model(
        batch, training=False, compute_force="forces" in targets, compute_stress=strained, compute_virials=strained
    )


def mace_numbers(fields: Mapping[str, Any], model: Any) -> Tensor:
    kinds = fields["node_attrs"].argmax(1)
    table = unwrap(model).atomic_numbers
    return table[delivered(kinds, table.device)]  # fetching the table would wait for the device


def unpack_schnetpack(batch: Mapping[str, Any], model: Any) -> dict[str, Any]:
    """The two ends of its edges lie apart."""
    fields = dict(batch)
    if "_idx_i" in fields:
        fields["edge_index"] = torch.stack([fields.pop("_idx_i"), fields.pop("_idx_j")])
    return fields


def call_schnetpack(model: Any, batch: Any, targets: Sequence[str]) -> Any:
    """As in its own validation, the postprocessors stay off: they would add back what the loader has taken out."""
    network = unwrap(model)
    before = network.do_postprocessing
    network.do_postprocessing = False
    if "edge_index" in batch:
        batch["_idx_i"], batch["_idx_j"] = batch.pop("edge_index")
    try:
        return model(batch)
    finally:
        network.do_postprocessing = before


def call_torchmdnet(model: Any, batch: Any, targets: Sequence[str]) -> dict[str, Any]:
    """Only its Lightning module knows whether the network was trained with charges and spins."""
    fields = dict(batch if isinstance(batch, Mapping) else batch.to_dict())
    settings = getattr(unwrap(model), "hparams", None)
    inputs = {name: fields.pop(name, None) for name in ("z", "pos", "batch", "box", "q", "s")}
    for name, setting in (("q", "charge"), ("s", "spin")):
        if inputs[name] is not None and settings is None:
            raise ValueError(f"the batch has {name!r}; pass the LNNP, whose settings say if the model reads it.")
        inputs[name] = inputs[name] if settings and settings.get(setting) else None
    extras = {name: value for name, value in fields.items() if name not in ("y", "neg_dy")}
    energy, forces = model(**inputs, extra_args=extras)
    return {"energy": energy, "forces": forces}


def unpack_torchani(batch: Mapping[str, Tensor], model: Any) -> dict[str, Any]:
    """Its arrays are padded to the largest structure, with a species of -1."""
    real = batch["species"] >= 0
    numbers = batch["species"][real]
    if not getattr(unwrap(model), "periodic_table_index", True):
        numbers = unwrap(model).atomic_numbers.to(numbers.device)[numbers]
    labels = {"energy": batch.get("energies"), "forces": batch["forces"][real] if "forces" in batch else None}
    return {**batch, **labels, "atomic_numbers": numbers, "n_atoms": real.sum(1)}


def call_torchani(model: Any, batch: Mapping[str, Tensor], targets: Sequence[str]) -> dict[str, Tensor]:
    positions = batch["coordinates"].requires_grad_("forces" in targets)
    energy = model((batch["species"], positions), batch.get("cell"), batch.get("pbc")).energies
    if "forces" not in targets:
        return {"energy": energy}
    return {"energy": energy, "forces": -torch.autograd.grad(energy.sum(), positions)[0][batch["species"] >= 0]}


def unpack_chgnet(batch: Sequence[Any], model: Any) -> dict[str, Any]:
    """A list of graphs, and a dict of lists. Energies are per atom, and stress is in GPa."""
    graphs, labels = batch
    numbers = [graph.atomic_number for graph in graphs]
    counts = torch.tensor(list(map(len, numbers)))
    fields = {"graphs": graphs, "atomic_numbers": torch.cat(numbers), "n_atoms": counts}
    fields["cell"] = torch.stack([graph.lattice.detach() for graph in graphs])
    return fields | _from_chgnet(labels, counts, model)


def _from_chgnet(values: Mapping[str, Any], counts: Tensor, model: Any) -> dict[str, Tensor]:
    found = {}
    if "e" in values:
        found["energy"] = values["e"].double() * (counts if unwrap(model).is_intensive else 1)
    if "f" in values:
        found["forces"] = torch.cat(list(values["f"]))
    if "s" in values:
        found["stress"] = torch.stack(list(values["s"])) / GPA
    if "m" in values:
        moments = zip(values["m"], counts.tolist(), strict=True)
        found["magmoms"] = torch.cat([torch.full((n,), torch.nan) if m is None else m.flatten() for m, n in moments])
    return found


def call_chgnet(model: Any, batch: Mapping[str, Any], targets: Sequence[str]) -> dict[str, Tensor]:
    task = "ef" + "s" * ("stress" in targets or "virials" in targets) + "m" * ("magmoms" in targets)
    counts = batch["n_atoms"]
    return _from_chgnet(model(moved(batch["graphs"], counts.device), task=task), counts, model)


def unpack_matgl(batch: Sequence[Any], model: Any) -> dict[str, Any]:
    """A graph, the cells and the state; then any of energy, forces, stress in GPa, and moments or charges."""
    graph, cells, state, *labels = batch
    potential = unwrap(model)
    counts = graph.ptr.diff()
    numbers = torch.tensor([atomic_number(symbol) for symbol in potential.model.element_types])[graph.node_type]
    last = "magmoms" if potential.calc_magmom else "charges"
    fields = dict(zip(("energy", "forces", "stress", last), labels, strict=False))
    stress = fields.pop("stress", None)
    if stress is not None and stress.dim() > 1:  # else it is a placeholder
        fields["stress"] = stress / GPA
    inputs = {_OF_GRAPH + name: value for name, value in graph.to_dict().items() if isinstance(value, Tensor)}
    inputs["ptr"] = inputs.pop(_OF_GRAPH + "ptr")
    inputs["batch"] = inputs.pop(_OF_GRAPH + "batch")
    inputs |= {"cell": cells.reshape(-1, 3, 3), "state": state}
    return fields | inputs | {"atomic_numbers": numbers, "n_atoms": counts}


def call_matgl(model: Any, batch: Mapping[str, Any], targets: Sequence[str]) -> dict[str, Any]:
    from torch_geometric.data import Batch

    potential = unwrap(model)
    if potential.calc_charge:
        raise ValueError("a MatGL potential with charges needs each total charge; pass a Convention with call=.")
    own = {name.removeprefix(_OF_GRAPH): value for name, value in batch.items() if name.startswith(_OF_GRAPH)}
    graph = Batch(**own, batch=batch["batch"], ptr=batch["ptr"], num_nodes=len(batch["batch"]))
    energy, forces, stress, _, *moments = model(graph, batch["cell"], batch["state"])
    return {
        "energy": energy,
        "forces": forces if potential.calc_forces else None,
        "stress": stress / GPA if potential.calc_stresses else None,
        "magmoms": moments[0] if moments else None,
    }


def _orb_names(network: Any) -> dict[str, str]:
    """Each target's key among the labels. It includes the level of theory, as in `energy-d3`."""
    if hasattr(network, "grad_forces_name"):
        return {"energy": network.energy_name, "forces": network.forces_name, "stress": network.stress_name}
    return {name: head.target.fullname for name, head in network.heads.items() if hasattr(head, "target")}


def unpack_orb(batch: Any, model: Any) -> dict[str, Any]:
    """Its `AtomGraphs` holds dicts, with the labels of atoms and of structures apart."""
    labels = {**(batch.node_targets or {}), **(batch.system_targets or {})}
    fields = {target: labels.get(key) for target, key in _orb_names(unwrap(model)).items()}
    return fields | {
        "graph": batch,
        "atomic_numbers": batch.atomic_numbers,
        "n_atoms": batch.n_node,
        "cell": batch.cell,
    }


def call_orb(model: Any, batch: Mapping[str, Any], targets: Sequence[str]) -> dict[str, Any]:
    """Its `forward` gives no total energies. A conservative model's forces are its gradients, as in its calculator."""
    network = unwrap(model)
    out = network.predict(moved(batch["graph"], batch["n_atoms"].device))
    if not hasattr(network, "grad_forces_name"):
        return out
    keys = {"energy": network.energy_name, "forces": network.grad_forces_name, "stress": network.grad_stress_name}
    return {target: out.get(key) for target, key in keys.items()}
