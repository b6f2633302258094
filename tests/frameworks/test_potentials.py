"""The real MACE, NequIP and SevenNet. `make test-integrations` installs them."""

import ase.io
import frameworks
import pytest
import torch
from ase.build import bulk
from ase.calculators.singlepoint import SinglePointCalculator
from toys import used

from fuseval import AtomisticEvaluator, collect_predictions
from fuseval.integrations.ase import CalculatorEvaluator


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


@pytest.mark.parametrize("through", ["batches", "calculator"])
def test_sevennet_0(data, through):
    calculators = pytest.importorskip("sevenn.calculator")
    images = ase.io.read(data / "mlearn_test.xyz", ":")
    if through == "batches":
        evaluator = AtomisticEvaluator(*frameworks.sevennet(data / "mlearn_test.xyz")[:2], frameworks.TARGETS)
    else:
        evaluator = CalculatorEvaluator(
            calculators.SevenNetCalculator("7net-0", device="cpu"), images, frameworks.TARGETS
        )
    metrics = {}
    for evaluator.groups in ([atoms[0].symbol for atoms in images], [atoms.info["config_type"] for atoms in images]):
        metrics |= evaluator()
    for group, expected in KNOWN.items():
        got = [metrics[group + key] for key in ("energy_mae", "forces_mae", "forces_rmse", "stress_mae")]
        assert got == pytest.approx(expected, rel=1e-3)
