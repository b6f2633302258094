import numpy as np
import pytest
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from ase.constraints import FixAtoms

from fuseval.integrations.ase import CalculatorEvaluator


def test_a_calculator_against_shifted_labels():
    images = []
    for number in range(4):
        atoms = bulk("Cu", cubic=True)
        atoms.rattle(0.1, seed=number)
        atoms.calc, atoms.info["kind"] = EMT(), "ab"[number % 2]
        labels = {"energy": atoms.get_potential_energy() + 4 * number, "forces": atoms.get_forces() + 0.5}
        labels |= {"stress": atoms.get_stress() - 0.25} if number else {}
        atoms.calc, atoms.constraints = SinglePointCalculator(atoms, **labels), [FixAtoms([0])]
        images.append(atoms)
    targets = ["energy", "forces", "stress", "virials"]
    evaluator = CalculatorEvaluator(EMT(), images, targets, ["bias"], groups="kind", atomic_energies="average")
    expected = {"energy_bias": -1.5, "b/energy_bias": -2, "forces_bias": -0.5, "stress_bias": 0.25}
    expected["virials_bias"] = -0.25 * images[0].get_volume()
    metrics = evaluator()
    assert {key: metrics[key] for key in expected} == pytest.approx(expected)
    assert evaluator.report().counts["stress"] == {"scored": 3, "skipped": 1} and evaluator.report().worst(1)[0][0] == 3
    assert isinstance(images[0].calc, SinglePointCalculator) and np.all(images[0].get_forces()[0] == 0)


def test_labels_that_are_unclear():
    atoms = bulk("Cu")
    atoms.info |= {"REF_energy": 1.0, "dft_energy": 2.0}
    with pytest.raises(ValueError, match="REF_energy or dft_energy; choose with keys="):
        CalculatorEvaluator(EMT(), [atoms], ["energy"])()
    assert CalculatorEvaluator(EMT(), [atoms], ["energy"], keys={"energy": "dft_energy"})()["energy_mae"] > 1.9
    atoms.calc = EMT()
    with pytest.raises(ValueError, match="attached"):
        CalculatorEvaluator(atoms.calc, [atoms])
