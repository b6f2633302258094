"""Other packages' own potentials, at widths that people train, on the loaders of `frameworks`.

Each builder takes the file of structures and returns a `Potential`. They import their packages, so that any subset
can be installed.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import frameworks
import torch

from fuseval import Convention

WITHOUT_STRESS = "energy", "forces"


class Potential(NamedTuple):
    model: Any
    loader: Any
    own: Callable[[], Any]  # the package's validation loop, or a plain one where it has none
    targets: tuple[str, ...] = tuple(frameworks.TARGETS)
    convention: Convention | None = None


def plain_loop(model, loader, call):
    def step(batch):
        out = call(model, batch, WITHOUT_STRESS)
        return {target: (out[target], batch[target]) for target in WITHOUT_STRESS}

    return lambda: frameworks.pooled(map(step, loader))


def sevennet(path):
    return Potential(*frameworks.sevennet(path))


def mace(path):
    return Potential(*frameworks.mace(path))


def mace_deployed(path):
    return Potential(*frameworks.mace(path, deployed=True))


def nequip(path):
    return Potential(*frameworks.nequip(path))


def allegro(path):
    return Potential(*frameworks.nequip(path, allegro=True))


def chgnet(path):
    return Potential(*frameworks.chgnet(path))


def matgl_tensornet(path):
    return Potential(*frameworks.matgl(path, units=32))


def schnetpack_painn(path):
    return Potential(*frameworks.schnetpack(path, representation="PaiNN", features=64), WITHOUT_STRESS)


def torchani(path):
    return Potential(*frameworks.torchani(path), WITHOUT_STRESS)


def orb_v3(path):
    return Potential(*frameworks.orb(path, width=64))


def geometric_schnet(path):
    """It builds its graph in `forward`. Its own search needs a compiled package that PyPI lacks."""
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader
    from torch_geometric.nn.models import SchNet

    def neighbours(positions, owner):
        near = (torch.cdist(positions, positions) < 5) & (owner[:, None] == owner)
        edges = near.fill_diagonal_(False).nonzero().T
        return edges, (positions[edges[0]] - positions[edges[1]]).norm(dim=1)

    def call(model, batch, targets):
        positions = batch.pos.clone().requires_grad_()
        energy = model(batch.z, positions, batch.batch).flatten()
        return {"energy": energy, "forces": -torch.autograd.grad(energy.sum(), positions)[0]}

    items = [
        Data(z=torch.tensor(atoms.numbers), pos=torch.tensor(atoms.positions).float(), energy=energy, forces=forces)
        for atoms, energy, forces in frameworks.labelled(path)
    ]
    loader = DataLoader(items, 8)
    model = SchNet(64, 64, 3, 25, 5.0, neighbours).eval()
    return Potential(model, loader, plain_loop(model, loader, call), WITHOUT_STRESS, Convention(call=call))


def pet(path):
    """metatrain's PET, whose batches are lists of TorchScript objects."""
    from metatomic.torch import systems_to_torch
    from metatrain.pet import PET
    from metatrain.utils.architectures import get_default_hypers
    from metatrain.utils.data import DatasetInfo
    from metatrain.utils.data.target_info import get_energy_target_info
    from metatrain.utils.evaluate_model import evaluate_model
    from metatrain.utils.neighbor_lists import get_system_with_neighbor_lists

    settings = get_default_hypers("pet")["model"] | {"d_pet": 64, "d_head": 64, "d_node": 64, "d_feedforward": 128}
    wanted = {"energy": get_energy_target_info("energy", {"quantity": "energy", "unit": "eV"}, True)}
    model = PET(settings, DatasetInfo("angstrom", list(frameworks.SPECIES.values()), wanted)).eval()
    lists = model.requested_neighbor_lists()

    def collate(items):
        images, energies, forces = zip(*items, strict=True)
        numbers = {"numbers": torch.cat([s.types for s in images]), "n_atoms": torch.tensor(list(map(len, images)))}
        return {"systems": list(images), "energy": torch.cat(energies), "forces": torch.cat(forces), **numbers}

    def call(model, batch, targets):
        block = evaluate_model(model, batch["systems"], wanted, is_training=False)["energy"].block()
        return {"energy": block.values.flatten(), "forces": -block.gradient("positions").values.view(-1, 3)}

    items = [
        (get_system_with_neighbor_lists(systems_to_torch(atoms, torch.float32), lists), energy, forces)
        for atoms, energy, forces in frameworks.labelled(path)
    ]
    loader = torch.utils.data.DataLoader(items, 8, collate_fn=collate)
    return Potential(model, loader, plain_loop(model, loader, call), WITHOUT_STRESS, Convention(call=call, geometry=()))


# By the package that each needs.
POTENTIALS = {
    sevennet: "sevenn",
    mace: "mace",
    mace_deployed: "mace",
    nequip: "nequip",
    allegro: "allegro",
    chgnet: "chgnet",
    matgl_tensornet: "matgl",
    schnetpack_painn: "schnetpack",
    torchani: "torchani",
    orb_v3: "orb_models",
    geometric_schnet: "matgl",
    pet: "metatrain",
}
