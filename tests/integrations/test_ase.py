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


def strained(count):
    """Copper cells, with EMT's own energy and stress."""
    for number in range(count):
        atoms = bulk("Cu", a=3.4 + 0.05 * number)
        atoms.calc = EMT()
        yield atoms.copy(), atoms.get_potential_energy(), atoms.get_stress()


def test_names_are_chosen_from_all_structures():
    images = []
    for number, (atoms, energy, _) in enumerate(strained(3)):
        atoms.info |= {"MACE_energy": 9.0, "Config_Type": "1.10"}
        atoms.info |= [{}, {"REF_Energy": energy - 1}, {"REF_energy": 0.0, "config_energy_weight": 0}][number]
        images.append(atoms)
    evaluator = CalculatorEvaluator(
        EMT(), images, ["energy"], ["bias"], groups="config_type", atomic_energies="average"
    )
    assert evaluator() == pytest.approx({"energy_bias": 1, "1.10/energy_bias": 1})
    assert evaluator.report().counts["energy"] == {"scored": 1, "skipped": 2}
    with pytest.raises(ValueError, match="no structure has the energy 'pbe'"):
        CalculatorEvaluator(EMT(), images, ["energy"], keys={"energy": "pbe"})()


def test_a_stress_that_contradicts_its_virial_matters_only_if_it_is_scored():
    atoms, energy, stress = next(strained(1))
    atoms.info |= {"energy": energy, "stress": -stress, "virial": -stress * atoms.get_volume()}
    evaluator = CalculatorEvaluator(EMT(), [atoms], ["energy"], ["mae"])
    assert evaluator() == pytest.approx({"energy_mae": 0})
    evaluator.targets = ["virials"]
    with pytest.raises(ValueError, match="contradicts 'virial'"):
        evaluator()
    assert CalculatorEvaluator(EMT(), [atoms], ["stress"], keys={"stress": "virial"})()["stress_mae"] < 1e-12


def test_labels_in_the_units_of_vasp():
    images = []
    for atoms, _, stress in strained(2):
        atoms.info["REF_stress"] = -1602.176634 * stress
        images.append(atoms)
    with pytest.raises(ValueError, match="stress_unit='kbar' and stress_sign=-1"):
        CalculatorEvaluator(EMT(), images, ["stress"])()
    evaluator = CalculatorEvaluator(EMT(), images, ["stress"], stress_unit="kbar", stress_sign=-1)
    assert max(evaluator()["stress_mae"] for _ in range(2)) < 1e-12
