"""The real packages. `make test-integrations` installs them."""

import importlib.util
import json

import ase.io
import frameworks
import numpy as np
import pytest
import torch
from ase.build import bulk
from ase.calculators.singlepoint import SinglePointCalculator
from toys import scope, used

from fuseval import AtomisticEvaluator, collect_predictions
from fuseval.atomistic.model_energies import energies_of
from fuseval.cli.main import main
from fuseval.integrations.ase import CalculatorEvaluator
from fuseval.integrations.batching import batching_of
from fuseval.integrations.models import loader_of


@pytest.fixture(autouse=True)
def default_dtype():
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture(params=[False, True], ids=["labelled", "partly labelled"])
def cells(request, tmp_path):
    images = []
    for number, element in enumerate([*frameworks.SPECIES] * 3):
        atoms = bulk(element, cubic=number % 2)
        atoms.rattle(0.1, seed=number)
        labels = {
            "energy": -3.0 * number,
            "forces": torch.randn(len(atoms), 3).numpy(),
            "stress": torch.randn(6).numpy() / 50,
        }
        if request.param and number % 4 < 3:
            del labels[frameworks.TARGETS[number % 4]]
        atoms.calc = SinglePointCalculator(atoms, **labels)
        images.append(atoms)
    ase.io.write(tmp_path / "cells.xyz", images)
    return tmp_path / "cells.xyz"


@pytest.mark.parametrize("name", ["mace", "nequip"])
@pytest.mark.parametrize("tune", [False, True])
def test_the_errors_that_the_package_computes(every_optimization, cells, name, tune):
    pytest.importorskip(name)
    model, loader, own = getattr(frameworks, name)(cells, 4)
    options = {"atomic_energies": torch.ones(119), "energy_per_atom": name != "mace", "tune": tune}
    evaluator = AtomisticEvaluator(model, loader, frameworks.TARGETS, **options)
    assert evaluator() == pytest.approx(own(), rel=1e-5)
    assert list(evaluator.report().breakdowns["element"]) == list(frameworks.SPECIES)
    assert not tune or used(evaluator) >= {"row_fusion", "workers", "regrouping"}, evaluator.explain()
    energies = collect_predictions(model, loader, "cpu", ["energy"], **options)["energy"]
    assert float((energies[0] - energies[1]).abs().mean()) == pytest.approx(evaluator()["energy_mae"], rel=1e-5)


KNOWN = {
    "": (0.054857, 0.123267, 0.268262, 0.0044327),
    "Li/": (0.016472, 0.053397, 0.077854, 0.0005944),
    "Surface/": (0.047563, 0.105588, 0.208060, 0.0011488),
}


def assert_known(metrics, *groups):
    for group in groups:
        got = [metrics[group + key] for key in ("energy_mae", "forces_mae", "forces_rmse", "stress_mae")]
        assert got == pytest.approx(KNOWN[group], rel=1e-3)


def test_sevennet_0_on_its_own_loader(data, tmp_path):
    pytest.importorskip("sevenn")
    lithium = [atoms for atoms in ase.io.read(data / "mlearn_test.xyz", ":") if atoms[0].symbol == "Li"]
    ase.io.write(tmp_path / "lithium.xyz", lithium)
    model, loader, _ = frameworks.sevennet(tmp_path / "lithium.xyz")
    evaluator = AtomisticEvaluator(model, loader, frameworks.TARGETS, groups=["Li"] * len(lithium))
    assert_known(evaluator(), "Li/")
    assert scope(evaluator) == "CALL", evaluator.explain()  # also after NequIP has changed TorchScript's settings


def test_sevennet_0_in_one_command(data, capsys):
    pytest.importorskip("sevenn")
    assert main(["eval", "7net-0", str(data / "mlearn_test.xyz"), "--json", "--device", "cpu"]) == 0
    assert_known(json.loads(capsys.readouterr().out)["metrics"], "", "Surface/")


def own_errors(calculator, images):
    """The mean absolute errors that a calculator gives one structure at a time."""
    errors = {target: [] for target in frameworks.TARGETS}
    for labelled in images:
        atoms = labelled.copy()
        atoms.calc = calculator
        errors["energy"].append([(atoms.get_potential_energy() - labelled.get_potential_energy()) / len(atoms)])
        errors["forces"].append((atoms.get_forces() - labelled.get_forces()).ravel())
        errors["stress"].append((atoms.get_stress(voigt=False) - labelled.get_stress(voigt=False)).ravel())
    return {f"{target}_mae": abs(np.concatenate(parts)).mean() for target, parts in errors.items()}


@pytest.mark.parametrize("cells", [False], indirect=True)
@pytest.mark.parametrize(
    "kind", ["mace", "mace-compiled", "mace-lammps", "nequip", "allegro", "sevenn", "chgnet", "matgl"]
)
def test_eval_against_the_packages_calculator(cells, kind, tmp_path, capsys):
    pytest.importorskip(kind.partition("-")[0])
    images = ase.io.read(cells, ":6")
    unknown = bulk("Cu")
    unknown.numbers[:] = 110
    ase.io.write(cells, [*images, unknown])
    model = frameworks.saved(kind, cells, tmp_path)
    capsys.readouterr()
    assert main(["eval", model, str(cells), "--json", "--metrics", "mae", "--device", "cpu"]) == 3
    out, error = capsys.readouterr()
    assert "frame 6 is left out" in error
    calculator = loader_of(model, "cpu")()
    assert batching_of(calculator) is not None
    evaluator = CalculatorEvaluator(calculator, images, frameworks.TARGETS, ["mae"])
    metrics = evaluator()
    expected = own_errors(calculator, images)
    assert json.loads(out)["metrics"] == pytest.approx(expected, rel=1e-4)
    assert metrics == pytest.approx(expected, rel=1e-4)
    if kind in ("mace", "sevenn", "chgnet", "matgl"):
        future = evaluator.submit()
        evaluator.release()
        assert future.result().metrics == pytest.approx(expected, rel=1e-4) and future.weights


@pytest.mark.parametrize("cells", [False], indirect=True)
def test_a_head_of_mace(cells, tmp_path, capsys):
    pytest.importorskip("mace")
    from mace.calculators import MACECalculator

    model = frameworks.mace(cells, heads=["pbe", "scan"])[0]
    torch.save(model, tmp_path / "heads.model")
    command = ["eval", str(tmp_path / "heads.model"), str(cells), "--json", "--device", "cpu", "--e0", "model"]
    assert main(command) == 1 and "pbe, scan" in capsys.readouterr().err
    assert main([*command, "--head", "scan"]) == 0
    metrics = json.loads(capsys.readouterr().out)["metrics"]
    calculator = MACECalculator(models=[model], head="scan", default_dtype="float32")
    expected = own_errors(calculator, ase.io.read(cells, ":"))
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert energies_of(calculator)[[3, 42]].tolist() == [-6, -11]


@pytest.mark.parametrize("name", ["mace", "nequip"])
def test_the_models_own_reference_energies(cells, name):
    pytest.importorskip(name)
    table = energies_of(getattr(frameworks, name)(cells)[0])
    assert table[[3, 14, 42]].tolist() == {"mace": [0, -1, -5], "nequip": [-3] * 3}[name] and table[1].isnan()


def test_maces_evaluate_and_loss(every_optimization, cells):
    pytest.importorskip("mace")
    from mace import modules, tools

    from fuseval.integrations.mace import evaluate

    model, loader, _ = frameworks.mace(cells, 3)
    for graph in loader.dataset[::2]:
        graph.weight = 3 * graph.weight
    loss = modules.WeightedEnergyForcesStressLoss(1.0, 10.0, 100.0)
    arguments = model, loss, loader, {"forces": True, "virials": False, "stress": True}, torch.device("cpu")
    own_loss, own = tools.evaluate(*arguments)
    our_loss, ours = evaluate(*arguments)
    assert our_loss == pytest.approx(own_loss, rel=1e-5)
    assert {**ours, "time": 0} == pytest.approx({**own, "time": 0}, rel=1e-4)
    evaluator = AtomisticEvaluator(model, loader, frameworks.TARGETS, loss=lambda out, batch: loss(batch, out))
    assert evaluator()["loss"] == pytest.approx(3 * own_loss, rel=1e-5)  # MACE divides by the batch size once more
    assert "regrouping" in used(evaluator)


@pytest.mark.parametrize("cells", [False], indirect=True)
@pytest.mark.parametrize("name", ["schnetpack", "chgnet", "matgl", "torchani", "torchmdnet", "orb", "orb_direct"])
@pytest.mark.parametrize("tune", [False, True])
def test_a_packages_own_loader(every_optimization, cells, name, tune):
    if importlib.util.find_spec("orb_models" if name.startswith("orb") else name) is None:
        pytest.skip(f"{name} is not installed")
    model, loader, own = getattr(frameworks, name)(cells, 4)
    expected = own()
    targets = [key.removesuffix("_mae") for key in expected]
    per_atom = name in ("chgnet", "matgl")
    evaluator = AtomisticEvaluator(model, loader, targets, ["mae"], "average", per_atom, tune=tune)
    assert evaluator() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("cells", [False], indirect=True)
@pytest.mark.parametrize(("network", "compiled"), [("M3GNet", "MODULES"), ("CHGNet", "CALL")])
def test_matgls_networks_with_triplets(every_optimization, cells, network, compiled):
    pytest.importorskip("matgl")
    model, loader, own = frameworks.matgl(cells, 4, network=network)
    evaluator = AtomisticEvaluator(model, loader, frameworks.TARGETS, metrics=["mae"])
    expected = {name: value for name, value in own().items() if name.endswith("mae")}
    for _ in range(2):
        assert evaluator() == pytest.approx(expected, rel=1e-5)
    assert scope(evaluator) == compiled, evaluator.explain()
