"""Models, loaders and validation loops of other packages. Each needs its own environment.

    python benchmarks/frameworks.py FILE.xyz sevennet nequip

times fuseval against each package's own loop.
"""

import statistics
import sys
import time

import torch

SPECIES = {"Li": 3, "Si": 14, "Ni": 28, "Cu": 29, "Ge": 32, "Mo": 42}
TARGETS = ["energy", "forces", "stress"]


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
            recorder.update(model(batch).detach())
        errors = {name.partition(" ")[0].lower(): value for name, value in recorder.epoch_forward().items()}
        return {
            "energy_mae": errors["energy_mae"],
            "energy_rmse": errors["energy_rmse"],
            "forces_mae": errors["force_mae"],
        }

    return model, loader, own


def mace(path, batch_size=8):
    """An untrained MACE with 32 channels, and the package's `evaluate`."""
    import ase.io
    import numpy as np
    from mace import data, modules, tools  # before e3nn, whose constants it knows how to load

    from e3nn import o3  # isort: skip

    images, table = ase.io.read(path, ":"), tools.AtomicNumberTable(list(SPECIES.values()))
    for atoms in images:
        atoms.info |= {f"REF_{key}": value for key, value in atoms.calc.results.items() if key in ("energy", "stress")}
        atoms.arrays |= {f"REF_{key}": value for key, value in atoms.calc.results.items() if key == "forces"}
    keys = data.KeySpecification({"energy": "REF_energy", "stress": "REF_stress"}, {"forces": "REF_forces"})
    graphs = [data.AtomicData.from_config(data.config_from_atoms(atoms, keys), table, 5.0) for atoms in images]
    loader = tools.torch_geometric.dataloader.DataLoader(graphs, batch_size)
    block = modules.interaction_classes["RealAgnosticResidualInteractionBlock"]
    torch.manual_seed(0)
    model = modules.ScaleShiftMACE(
        **{"r_max": 5.0, "num_bessel": 8, "num_polynomial_cutoff": 5, "max_ell": 3, "correlation": 3},
        **{"interaction_cls": block, "interaction_cls_first": block, "num_interactions": 2, "num_elements": 6},
        **{
            "hidden_irreps": o3.Irreps("32x0e + 32x1o"),
            "MLP_irreps": o3.Irreps("16x0e"),
            "gate": torch.nn.functional.silu,
        },
        **{"atomic_energies": -np.arange(6.0), "avg_num_neighbors": 30.0, "atomic_numbers": table.zs},
        **{"atomic_inter_scale": 1.0, "atomic_inter_shift": 0.0},
    )

    def own():
        from mace.tools.train import evaluate

        outputs = {"forces": True, "virials": False, "stress": True}
        errors = evaluate(model, modules.WeightedEnergyForcesLoss(), loader, outputs, torch.device("cpu"))[1]
        # Total energies: its per-atom figure counts the unlabelled structures too.
        names = {"energy": "e", "forces": "f", "stress": "stress"}
        return {f"{t}_{metric}": float(errors[f"{metric}_{n}"]) for t, n in names.items() for metric in ("mae", "rmse")}

    return model, loader, own


def nequip(path, batch_size=8):
    """An untrained NequIP with 32 features, and the package's metrics manager."""
    import ase.io
    from nequip.data import AtomicDataDict, from_ase, transforms
    from nequip.model import NequIPGNNModel
    from nequip.train import EnergyForceStressMetrics
    from nequip.utils.global_state import set_global_state

    set_global_state()  # makes float64 the default
    types = transforms.ChemicalSpeciesToAtomTypeMapper(list(SPECIES), dict(zip(SPECIES, SPECIES, strict=True)))
    neighbours, graphs = transforms.NeighborListTransform(5.0), []
    for atoms in ase.io.read(path, ":"):
        absent = {"total_energy": (1, 1), "forces": (len(atoms), 3), "stress": (1, 3, 3)}
        graphs.append(
            {key: torch.full(shape, torch.nan) for key, shape in absent.items()} | neighbours(types(from_ase(atoms)))
        )
    loader = torch.utils.data.DataLoader(graphs, batch_size, collate_fn=AtomicDataDict.batched_from_list)
    model = NequIPGNNModel(
        seed=0, model_dtype="float32", type_names=list(SPECIES), r_max=5.0, num_layers=3, avg_num_neighbors=30.0,
        per_type_energy_shifts=-3.0, per_type_energy_scales=1.0,
    ).eval()  # fmt: skip

    def own():
        manager = EnergyForceStressMetrics(ignore_nan=dict.fromkeys(("total_energy", "forces", "stress"), True))
        for batch in loader:
            manager({key: value.detach() for key, value in model(batch.copy()).items()}, batch)
        errors = {name.removeprefix("per_atom_"): float(value) for name, value in manager.compute().items()}
        return {f"{t}_{metric}": errors[f"{t}_{metric}"] for t in TARGETS for metric in ("mae", "rmse")}

    return model, loader, own


if __name__ == "__main__":
    from fuseval import AtomisticEvaluator

    for name in sys.argv[2:]:
        model, loader, own = globals()[name](sys.argv[1])
        evaluator, seconds = AtomisticEvaluator(model, loader, TARGETS), []
        for call in [own, evaluator] * 3:
            begin = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - begin)
        theirs, ours = statistics.median(seconds[::2]), statistics.median(seconds[3::2])
        print(f"{name}: own loop {theirs:.2f} s; ours {ours:.2f} s, {theirs / ours:.1f}x; first {seconds[1]:.2f} s")
        print(evaluator.explain())
