"""Models, loaders and validation loops of other packages. Each needs its own environment."""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

SPECIES = {"Li": 3, "Si": 14, "Ni": 28, "Cu": 29, "Ge": 32, "Mo": 42}
TARGETS = ["energy", "forces", "stress"]
GPA = 160.2176634  # in one eV/Å³
# `nequip-train`, without Python 3.14's check of help texts. Hydra 1.3 fails it, and 1.4 can't build an Allegro.
NEQUIP_TRAIN = """
import argparse
from nequip.scripts.train import main

argparse.ArgumentParser._check_help = lambda parser, action: None
main()
"""


def device_of(model):
    return next(model.parameters()).device


def sevennet(path, batch_size=8):
    """Pretrained SevenNet-0, and a plain loop with the package's error recorder."""
    from sevenn import util
    from sevenn.train.graph_dataset import SevenNetGraphDataset
    from torch_geometric.loader import DataLoader

    model = util.load_checkpoint("7net-0").build_model().eval()
    model.set_is_batch_data(True)
    loader = DataLoader(SevenNetGraphDataset.file_to_graph_list(str(path), cutoff=model.cutoff), batch_size)

    def own():
        recorder = util.get_error_recorder()
        for batch in loader:
            recorder.update(model(batch.to(device_of(model))).detach())
        errors = {name.partition(" ")[0].lower(): value for name, value in recorder.epoch_forward().items()}
        return {
            "energy_mae": errors["energy_mae"],
            "energy_rmse": errors["energy_rmse"],
            "forces_mae": errors["force_mae"],
        }

    return model, loader, own


def mace(path, batch_size=8, heads=("Default",), deployed=False):
    """An untrained MACE with 32 channels, and the package's `evaluate`."""
    import ase.io
    import numpy as np
    from mace import data, modules, tools  # before e3nn, whose constants it knows how to load

    from e3nn import o3  # isort: skip

    images, table = ase.io.read(path, ":"), tools.AtomicNumberTable(list(SPECIES.values()))
    images = [atoms for atoms in images if atoms.calc]
    for atoms in images:
        atoms.info |= {f"REF_{key}": value for key, value in atoms.calc.results.items() if key in ("energy", "stress")}
        atoms.arrays |= {f"REF_{key}": value for key, value in atoms.calc.results.items() if key == "forces"}
    keys = data.KeySpecification({"energy": "REF_energy", "stress": "REF_stress"}, {"forces": "REF_forces"})
    graphs = [data.AtomicData.from_config(data.config_from_atoms(atoms, keys), table, 5.0) for atoms in images]
    loader = tools.torch_geometric.dataloader.DataLoader(graphs, batch_size)
    block = modules.interaction_classes["RealAgnosticResidualInteractionBlock"]
    torch.manual_seed(0)
    model = modules.ScaleShiftMACE(
        r_max=5.0,
        num_bessel=8,
        num_polynomial_cutoff=5,
        max_ell=3,
        correlation=3,
        interaction_cls=block,
        interaction_cls_first=block,
        num_interactions=2,
        num_elements=len(SPECIES),
        hidden_irreps=o3.Irreps("32x0e + 32x1o"),
        MLP_irreps=o3.Irreps("16x0e"),
        gate=torch.nn.functional.silu,
        atomic_energies=-np.arange(6.0 * len(heads)).reshape(len(heads), -1).squeeze(),
        avg_num_neighbors=30.0,
        atomic_numbers=table.zs,
        atomic_inter_scale=[1.0] * len(heads),
        atomic_inter_shift=[0.0] * len(heads),
        heads=list(heads),
    )
    if deployed:
        from e3nn.util import jit

        model = jit.compile(model)

    def own():
        from mace.tools.train import evaluate

        outputs = {"forces": True, "virials": False, "stress": True}
        errors = evaluate(model, modules.WeightedEnergyForcesLoss(), loader, outputs, device_of(model))[1]
        # Total energies: its per-atom figure counts the unlabelled structures too.
        names = {"energy": "e", "forces": "f", "stress": "stress"}
        return {f"{t}_{metric}": float(errors[f"{metric}_{n}"]) for t, n in names.items() for metric in ("mae", "rmse")}

    return model, loader, own


def nequip(path, batch_size=8, allegro=False):
    """An untrained NequIP or Allegro of the default width, and the package's metrics manager."""
    import ase.io
    from nequip.data import AtomicDataDict, from_ase, transforms
    from nequip.model import NequIPGNNModel
    from nequip.train import EnergyForceStressMetrics
    from nequip.utils.global_state import set_global_state

    set_global_state()  # makes float64 the default
    types = transforms.ChemicalSpeciesToAtomTypeMapper(list(SPECIES), dict(zip(SPECIES, SPECIES, strict=True)))
    neighbours, graphs = transforms.NeighborListTransform(5.0), []
    for atoms in filter(lambda atoms: atoms.calc, ase.io.read(path, ":")):
        absent = {"total_energy": (1, 1), "forces": (len(atoms), 3), "stress": (1, 3, 3)}
        graphs.append(
            {key: torch.full(shape, torch.nan) for key, shape in absent.items()} | neighbours(types(from_ase(atoms)))
        )
    loader = torch.utils.data.DataLoader(graphs, batch_size, collate_fn=AtomicDataDict.batched_from_list)
    settings = {"seed": 0, "model_dtype": "float32", "type_names": list(SPECIES), "r_max": 5.0}
    settings |= {"avg_num_neighbors": 30.0, "per_type_energy_shifts": -3.0, "per_type_energy_scales": 1.0}
    if allegro:
        from allegro.model import AllegroModel

        embedding = {"_target_": "allegro.nn.TwoBodyBesselScalarEmbed"}
        model = AllegroModel(l_max=1, radial_chemical_embed=embedding, **settings).eval()
    else:
        model = NequIPGNNModel(num_layers=3, **settings).eval()

    def own():
        manager = EnergyForceStressMetrics(ignore_nan=dict.fromkeys(("total_energy", "forces", "stress"), True))
        manager.to(device_of(model))
        for batch in loader:
            batch = AtomicDataDict.to_(batch, device_of(model))
            manager({key: value.detach() for key, value in model(batch.copy()).items()}, batch)
        errors = {name.removeprefix("per_atom_"): float(value) for name, value in manager.compute().items()}
        return {f"{t}_{metric}": errors[f"{t}_{metric}"] for t in TARGETS for metric in ("mae", "rmse")}

    return model, loader, own


def pooled(steps):
    """The mean absolute error of each target, from `{target: (prediction, label)}` for each batch."""
    errors = {}
    for step in steps:
        for target, (prediction, label) in step.items():
            errors.setdefault(f"{target}_mae", []).append((prediction.detach().flatten() - label.flatten()).abs())
    return {name: float(torch.cat(parts).mean()) for name, parts in errors.items()}


def labelled(path):
    """Each structure, its energy and its forces."""
    import ase.io

    for atoms in ase.io.read(path, ":"):
        yield atoms, torch.tensor([atoms.get_potential_energy()]).float(), torch.tensor(atoms.get_forces()).float()


def schnetpack(path, batch_size=8, representation="SchNet", features=32):
    """An untrained model with a postprocessor, and the package's task."""
    import schnetpack as spk

    converter = spk.interfaces.AtomsConverter(spk.transform.ASENeighborList(4.0))
    items = []
    for atoms, energy, forces in labelled(path):
        inputs = {key: value for key, value in converter(atoms).items() if not key.endswith(("_local", "_idx_m"))}
        items.append(inputs | {"energy": energy, "forces": forces})
    loader = spk.data.AtomsLoader(items, batch_size)
    offsets = spk.transform.AddOffsets("energy", add_mean=True)
    offsets.mean.fill_(5.0)
    model = spk.model.NeuralNetworkPotential(
        getattr(spk.representation, representation)(features, 2, spk.nn.GaussianRBF(8, 4.0), spk.nn.CosineCutoff(4.0)),
        [spk.atomistic.PairwiseDistances()],
        [spk.atomistic.Atomwise(features, output_key="energy"), spk.atomistic.Forces()],
        [offsets],
    )
    task = spk.task.AtomisticTask(model, [], optimizer_args={"lr": 0})

    def step(batch):
        out = task.predict_without_postprocessing(dict(batch))
        return {target: (out[target], batch[target]) for target in ("energy", "forces")}

    return model, loader, lambda: pooled(map(step, loader))


def chgnet(path, batch_size=8):
    """Pretrained CHGNet, and the errors from the package's loss."""
    import ase.io
    from chgnet.data.dataset import StructureData, collate_graphs
    from chgnet.model import CHGNet
    from chgnet.trainer.trainer import CombinedLoss
    from pymatgen.io.ase import AseAtomsAdaptor

    images = ase.io.read(path, ":")
    data = StructureData(
        [AseAtomsAdaptor.get_structure(atoms) for atoms in images],
        [atoms.get_potential_energy() / len(atoms) for atoms in images],
        [atoms.get_forces() for atoms in images],
        stresses=[atoms.get_stress(voigt=False) * -10 * GPA for atoms in images],  # VASP's sign and unit
        magmoms=[[0.5] * len(atoms) for atoms in images],
        shuffle=False,
    )
    loader = torch.utils.data.DataLoader(data, batch_size, collate_fn=collate_graphs)
    model = CHGNet.load(use_device="cpu", verbose=False).eval()

    def own():
        steps = [CombinedLoss(target_str="efsm")(labels, model(graphs, task="efsm")) for graphs, labels in loader]
        errors = {}
        for key, target in zip("efsm", [*TARGETS, "magmoms"], strict=True):
            sizes = [step[f"{key}_MAE_size"] for step in steps]
            mean = statistics.fmean([float(step[f"{key}_MAE"].detach()) for step in steps], sizes)
            errors[f"{target}_mae"] = mean / (GPA if key == "s" else 1)
        return errors

    return model, loader, own


def _matgl_potential(network="TensorNet", units=16):
    import matgl.models
    from matgl.apps.pes import Potential

    options = {"threebody_cutoff": 3.0} if network != "TensorNet" else {"units": units, "use_warp": False}
    torch.manual_seed(0)
    model = getattr(matgl.models, network)(tuple(SPECIES), cutoff=4.0, is_intensive=False, **options)
    return Potential(model, data_std=20.0).eval()


def matgl(path, batch_size=8, units=16, network="TensorNet"):
    """An untrained model, called on the batches of the package's collate function."""
    from matgl.ext.ase import Atoms2Graph
    from matgl.graph.data import collate_fn_pes

    items = []
    for atoms, energy, forces in labelled(path):
        graph, lattice, state = Atoms2Graph(tuple(SPECIES), 4.0).get_graph(atoms)
        stress = torch.tensor(atoms.get_stress(voigt=False) * GPA).float()
        labels = {"energies": energy, "forces": forces, "stresses": stress}
        items.append((graph, lattice, torch.tensor(state).float(), labels))
    loader = torch.utils.data.DataLoader(items, batch_size, collate_fn=collate_fn_pes)
    model = _matgl_potential(network, units)

    def step(batch):
        graph, lattices, state, energy, forces, stress = batch
        out = model(graph, lattices, state)
        atoms = graph.ptr.diff()
        return {
            "energy": (out[0] / atoms, energy / atoms),
            "forces": (out[1], forces),
            "stress": (out[2] / GPA, stress / GPA),
        }

    return model, loader, lambda: pooled(map(step, loader))


def torchani(path, batch_size=8):
    """An untrained ANI, on the structures as padded clusters of light elements."""
    from torchani.arch import simple_ani
    from torchani.grad import energies_and_forces
    from torchani.utils import pad_atomic_properties

    items = [
        {
            "species": torch.tensor([1, 6, 8])[torch.arange(len(atoms)) % 3][None],
            "coordinates": torch.tensor(atoms.positions).float()[None],
            "energies": energy,
            "forces": forces[None],
        }
        for atoms, energy, forces in labelled(path)
    ]
    loader = torch.utils.data.DataLoader(items, batch_size, collate_fn=pad_atomic_properties)
    model = simple_ani(("H", "C", "O"), "wb97x-631gd")

    def step(batch):
        out = energies_and_forces(model, batch["species"], batch["coordinates"])
        real = batch["species"] >= 0
        return {"energy": (out.energies, batch["energies"]), "forces": (out.forces[real], batch["forces"][real])}

    return model, loader, lambda: pooled(map(step, loader))


def torchmdnet(path, batch_size=8):
    """An untrained TensorNet, on the structures as clusters."""
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader
    from torchmdnet.models.model import TorchMD_Net
    from torchmdnet.models.output_modules import Scalar
    from torchmdnet.models.tensornet import TensorNet

    items = [
        Data(z=torch.tensor(atoms.numbers), pos=torch.tensor(atoms.positions).float(), y=energy[None], neg_dy=forces)
        for atoms, energy, forces in labelled(path)
    ]
    loader = DataLoader(items, batch_size)
    model = TorchMD_Net(TensorNet(16, 1, 8, static_shapes=False), Scalar(16), derivative=True).eval()

    def step(batch):
        energy, forces = model(batch.z, batch.pos, batch.batch)
        return {"energy": (energy, batch.y), "forces": (forces, batch.neg_dy)}

    return model, loader, lambda: pooled(map(step, loader))


def orb(path, batch_size=8, kind="conservative", width=16):
    """A small, untrained orb-v3, on the package's data set."""
    import ase.io
    from ase.stress import voigt_6_to_full_3x3_stress as full
    from orb_models.common.atoms.batch.graph_batch import AtomGraphs
    from orb_models.common.dataset.ase_sqlite_dataset import AseSqliteDataset
    from orb_models.common.dataset.property_definitions import PropertyConfig
    from orb_models.forcefield import pretrained
    from orb_models.forcefield.forcefield_adapter import ForcefieldAtomsAdapter

    labels = PropertyConfig(["forces"], [], ["energy", "stress"])
    with tempfile.TemporaryDirectory() as folder:
        ase.io.write(f"{folder}/cells.db", ase.io.read(path, ":"))
        data = AseSqliteDataset("cells", f"{folder}/cells.db", ForcefieldAtomsAdapter(4.0, 20), labels)
        graphs = [data[index] for index in range(len(data))]
    loader = torch.utils.data.DataLoader(graphs, batch_size, collate_fn=AtomGraphs.batch)
    build = getattr(pretrained, f"orb_v3_{kind}_architecture")
    model = build(latent_dim=width, base_mlp_hidden_dim=width, num_message_passing_steps=2, device="cpu").eval()
    model.loss_weights = dict.fromkeys([*model.heads, "grad_forces", "grad_stress"], 1.0)  # it is built with none

    def step(batch):
        out = {name.removeprefix("grad_"): value.detach() for name, value in model.predict(batch).items()}
        own = model.loss(batch).log["energy_mae_raw"]
        energy = batch.system_targets["energy"].flatten()
        torch.testing.assert_close((out["energy"] - energy).abs().mean().float(), own)
        stress = [torch.tensor(full(values)) for values in (out["stress"], batch.system_targets["stress"])]
        return {
            "energy": (out["energy"], energy),
            "forces": (out["forces"], batch.node_targets["forces"]),
            "stress": stress,
        }

    return model, loader, lambda: pooled(map(step, loader))


def orb_direct(path, batch_size=8):
    return orb(path, batch_size, "direct")


def saved(kind, path, folder):
    """What `fuseval eval` is given for a model of this kind, saved as its package saves it."""
    target = str(folder / "saved.model")
    if kind == "mace":
        torch.save(mace(path)[0], target)
    elif kind.startswith("mace"):
        model = mace(path)[0]
        from e3nn.util import jit
        from mace.calculators import LAMMPS_MACE

        jit.compile(LAMMPS_MACE(model) if kind == "mace-lammps" else model).save(target)
    elif kind in ("nequip", "allegro"):
        return _nequip_package(kind, path, folder)
    elif kind == "matgl":
        _matgl_potential().save(target)
    return {"sevenn": "7net-0", "chgnet": "chgnet"}.get(kind, target)


def _nequip_package(kind, path, folder):
    """One step of `nequip-train`, and `nequip-package`."""
    import ase.io
    import yaml

    ase.io.write(folder / "train.xyz", [atoms for atoms in ase.io.read(path, ":") if atoms.calc])
    names = list(SPECIES)
    transforms = [
        {"_target_": "nequip.data.transforms.ChemicalSpeciesToAtomTypeMapper", "model_type_names": names},
        {"_target_": "nequip.data.transforms.NeighborListTransform", "r_max": 4.0},
    ]
    loader = {"_target_": "torch.utils.data.DataLoader", "batch_size": 6}
    loss = {"_target_": "nequip.train.EnergyForceLoss"}
    model = {"seed": 0, "model_dtype": "float32", "type_names": names, "r_max": 4.0, "avg_num_neighbors": 20.0}
    if kind == "nequip":
        model |= {"_target_": "nequip.model.NequIPGNNModel", "num_layers": 2, "num_features": 8}
    else:
        model |= {"_target_": "allegro.model.AllegroModel", "l_max": 1, "num_layers": 1, "num_tensor_features": 4}
        model |= {"radial_chemical_embed": {"_target_": "allegro.nn.TwoBodyBesselScalarEmbed"}}
    data = {"_target_": "nequip.data.datamodule.ASEDataModule", "seed": 0, "transforms": transforms}
    data |= {
        "train_file_path": "train.xyz",
        "val_file_path": "train.xyz",
        "train_dataloader": loader,
        "val_dataloader": loader,
    }
    checkpoint = {"_target_": "lightning.pytorch.callbacks.ModelCheckpoint", "dirpath": str(folder), "save_last": True}
    config = {
        "run": ["train"],
        "data": data,
        "trainer": {"_target_": "lightning.Trainer", "max_epochs": 1, "logger": False, "callbacks": [checkpoint]},
        "training_module": {
            "_target_": "nequip.train.NequIPLightningModule",
            "model": model,
            "loss": loss,
            "val_metrics": loss,
            "optimizer": {"_target_": "torch.optim.Adam"},
        },
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    subprocess.run([sys.executable, "-c", NEQUIP_TRAIN, "-cp", folder, "-cn", "config"], cwd=folder, check=True)
    programs = Path(sys.executable).parent
    subprocess.run([programs / "nequip-package", "build", "last.ckpt", "saved.nequip.zip"], cwd=folder, check=True)
    return str(folder / "saved.nequip.zip")
