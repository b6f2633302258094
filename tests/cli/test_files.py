"""`fuseval score` on files as other programs write them. A frame has two atoms in a volume of 10."""

import bz2
import gzip
import json
import lzma
import os
import re
import threading

import ase.db
import ase.io
import numpy as np
import pytest

from fuseval.cli.main import main

CELL = 'Lattice="1 0 0 0 2 0 0 0 5"'
MACE = "REF_energy=-4 MACE_energy=-3"


def frame(info, cell=CELL, atoms=("Si 0 0 0", "Si 0 0 1"), **columns):
    """`columns` gives each atom these values under that name."""
    names = "".join(f":{name}:R:{np.size(value)}" for name, value in columns.items())
    values = " ".join(str(x) for value in columns.values() for x in np.ravel(value))
    rows = "".join(f"{atom} {values}\n" for atom in atoms)
    return f"{len(atoms)}\n{cell} Properties=species:S:1:pos:R:3{names} {info}\n{rows}"


def iso(x):
    return f'"{x} 0 0 0 {x} 0 0 0 {x}"'


@pytest.fixture
def run(tmp_path, capsys):
    def run(files, options):
        paths = []
        for number, file in enumerate([files] if isinstance(files, str) else files):
            paths.append(tmp_path / f"{number}.xyz" if isinstance(file, str) else file)
            if isinstance(file, str):
                paths[-1].write_text(file)
        return main(["score", *map(str, paths), *options.split()]), *capsys.readouterr()

    return run


@pytest.fixture
def bias(run):
    """The mean error by target, whose sign shows which side was taken for the prediction."""

    def bias(files, options="", metric="bias"):
        status, out, error = run(files, f"--json --metrics {metric} {options}")
        assert status == 0, error
        return {key.removesuffix(f"_{metric}"): value for key, value in json.loads(out)["metrics"].items()}

    return bias


@pytest.fixture
def refusal(run):
    def refusal(files, options=""):
        status, out, error = run(files, options)
        assert status == 1 and not out and error.count("\n") == 1
        return error

    return refusal


@pytest.mark.parametrize(
    "info",
    [
        MACE,
        "original_dataset_energy=-4 energy=-3",
        "dft_energy=-4 Energy=-3 free_energy=7",
        "energy=-4 gap_energy=-3",
        "energy_dft=-4 energy_GAP=-3",
        "energy_target=-4 energy_predicted=-3",
        "ENERGY=-4 nep4_energy=-3",
        "pbe_energy=-4 mace-mp-0_energy=-3",
        "REF_energy=-4 metatomic_energy=-3",
        "REF_energy=-4 per_atom_net_energy=-3",
        "REF_energy=-4 maxwell_unit_cell_free_energy=-3",
        "free_energy=-4 MACE_energy=-3",
        "dft_free_energy=-4 energy=-3",
        "energy=-4 y_energy=-4 pbe_energy=-4.0000001 MACE_energy=-3",
        f"{MACE} energy=-3",
        f"{MACE} free_energy=1 energy_gap=2 MACE_interaction_energy=3 energy_per_atom=4 MACE_energy_std=5",
        f'{MACE} note="a stress=1 lattice=2" REF_stress MACE_stress={iso(1)}',
    ],
)
def test_names_of_the_two_sides(bias, info):
    assert bias(frame(info)) == {"energy": 0.5}


@pytest.mark.parametrize(
    ("reference", "prediction"),
    [
        ("energy=-4", "energy=-4 MACE_energy=-3"),
        ("energy=-4", "energy=-4 run7_energy=-3"),
        ("energy=-4", "energy=-3 REF_energy=-4"),
        ("energy=-4 run7_energy=9", "energy=-3 free_energy=9"),
        ("free_energy=-4", "free_energy=-3"),
        ("original_dataset_energy=-4 energy=9", "original_dataset_energy=-4 energy=-3"),
        ("MACE_energy=-4", "REF_energy=-3"),
        (f"energy=-4 stress={iso(1)}", f"MACE_energy=-3 stress={iso(1)}"),
        (f"{MACE} MACE_stress={iso(1)}", f"energy=-3 stress={iso(2)}"),
        (f"energy=-4 run7_energy=9 run7_stress={iso(1)}", f"energy=-3 stress={iso(2)}"),
    ],
)
def test_names_in_two_files(bias, reference, prediction):
    assert bias([frame(reference), frame(prediction)]) == {"energy": 0.5}


@pytest.mark.parametrize(
    "info",
    [
        f"dft_energy=-4 energy=-3 dft_virial={iso(1)} virial={iso(1)}",
        f"{MACE} REF_stress={iso(1)} stress={iso(2)}",
        f"original_dataset_energy=-4 energy=-3 stress={iso(1)} virial={iso(-10)}",
    ],
)
def test_a_value_left_over_is_no_prediction(bias, info):
    assert bias(frame(info)) == {"energy": 0.5}


@pytest.mark.parametrize(
    ("label", "prediction"), [("REF", "MACE"), ("REF", "run7"), ("original_dataset", ""), ("dft", ""), ("", "gap")]
)
@pytest.mark.parametrize("unlabelled", [1, 300])
def test_frames_without_a_label_are_skipped_and_counted(run, label, prediction, unlabelled):
    label, prediction = (f"{tag}_energy".lstrip("_") for tag in (label, prediction))
    text = frame(f"{prediction}=9") * unlabelled + frame(f"{label}=-4 {prediction}=-3")
    report = json.loads(run(text, "--json --metrics bias")[1])
    assert report["metrics"] == {"energy_bias": 0.5}
    assert report["counts"]["energy"] == {"scored": 1, "skipped": unlabelled}


def test_names_that_change_between_frames(bias, refusal):
    spellings = frame(f"Energy=-4 MACE_energy=-3 virial={iso(-10)} MACE_stress={iso(1.3)}")
    spellings += frame(f"energy=-4 MACE_energy=-1 stress={iso(1)} MACE_stress={iso(1.3)}")
    assert bias(spellings) == pytest.approx({"energy": 1, "stress": 0.1})
    tags = frame(MACE) + frame("energy=-4 MACE_energy=-1")
    assert "REF_energy on some frames and energy on others" in refusal(tags)
    assert bias(tags, "--ref-energy REF_energy --pred-energy MACE_energy") == {"energy": 0.5}
    assert bias(tags, "--ref-energy ref_energy,energy") == {"energy": 1}


@pytest.mark.parametrize("label", ["energy", "pbe_energy"])
def test_a_guessed_side(bias, refusal, label):
    text = frame(f"{label}=-4 run7_energy=-3", **{label.replace("energy", "forces"): [1] * 3, "run7_forces": [3] * 3})
    assert bias(text, metric="mae") == {"energy": 0.5, "forces": 2}
    for options in ("--metrics bias", "--metrics mae,r2", "--metrics rel_rmse", "--fit-residual"):
        assert "choose with --ref-energy" in refusal(text, options)
    assert bias(text, "--ref-energy run7_energy") == {"energy": -0.5, "forces": -2}
    assert bias(text, "--pred-energy run7_energy") == {"energy": 0.5, "forces": 2}


def test_a_named_model_serves_every_target(bias):
    text = frame(f"{MACE} nep_energy=0 REF_stress={iso(1)} nep_stress={iso(2)}", force=[1] * 3, MACE_forces=[2] * 3)
    assert bias(text, "--pred-energy MACE_energy") == {"energy": 0.5, "forces": 1}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (frame("energy=-4 dft_energy=-4"), "no quantity has both"),
        (frame("energy=-4 pbe_energy=-4"), "no quantity has both"),
        (frame("energy=-4 free_energy=-3"), "no quantity has both"),
        (frame("energy=-4 energy_gap=1 kinetic_energy=2"), "no quantity has both"),
        (frame("MACE_energy=-4 gap_energy=-3"), "no quantity has both"),
        (frame(f"{MACE} energy=-4") * 300 + frame(f"{MACE} energy=-5"), "frame 300: the reference energy could be"),
        (frame(f"{MACE} nep_energy=-2"), "MACE_energy or nep_energy; choose with --pred-energy"),
        (frame(f"{MACE} weight=0"), "weight of zero"),
        (
            frame("", force=[1] * 3, gap_force=[2] * 3) * 257 + frame("", force=[1] * 3),
            "frame 257 has a reference forces",
        ),
        (frame(MACE).replace(":pos:", ":xyz:"), "expected the columns species and pos"),
        (frame(f'stress="1 2 3" MACE_stress={iso(1)}'), "stress has 3 values"),
    ],
    ids=range(11),
)
def test_unclear_files(refusal, text, message):
    assert message in refusal(text)


@pytest.mark.parametrize("change", [str.lower, str.upper, lambda text: text.replace("=", " = ")])
def test_letter_case_and_spacing(bias, change):
    reference = frame(f'energy=-4 virial={iso(-10)} Config_Type=7 pbc="T T T"', force=[1, 1, 1])
    prediction = frame(f"energy=-3 stress={iso(1.3)}", atoms=("Si 1 0 0", "Si 0 0 1"), forces=[2, 2, 2])
    expected = {"energy": 0.5, "forces": 1, "stress": 0.1}
    expected |= {f"7/{target}": value for target, value in expected.items()}
    assert bias([change(reference), prediction]) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["1.10", "007", "1e3", "T", "nan", "1,2", '"1 2"', '"a=b c"', "@x", "Größe"])
@pytest.mark.parametrize(("key", "options"), [("config_type", ""), ("Temperature", "--by temperature")])
def test_group_names_stay_text(bias, name, key, options):
    assert bias(frame(f"{key}={name} {MACE}"), options) == {"energy": 0.5, name.strip('"') + "/energy": 0.5}


@pytest.mark.parametrize(
    ("weight", "skipped"),
    [
        ("config_weight=0", "energy forces stress"),
        ("Weight=0.0", "energy forces stress"),
        ("energy_weight=0", "energy"),
        ("config_forces_weight=0", "forces"),
        ("config_virials_weight=0", "stress"),
        ("config_stress_weight=0", "stress"),
        ("config_stress_weight=0 config_virials_weight=1 config_energy_weight=0.1", ""),
    ],
)
def test_a_weight_of_zero_means_no_label(bias, weight, skipped):
    exact = frame(f"energy=1 nep_energy=1 virial={iso(-10)} nep_stress={iso(1)}", force=[1] * 3, nep_force=[1] * 3)
    off = f"{weight} energy=0 nep_energy=0.4 virial={iso(0)} nep_stress={iso(0.6)}"
    expected = {target: 0 if target in skipped else 0.1 for target in ("energy", "forces", "stress")}
    assert bias(exact + frame(off, force=[0] * 3, nep_force=[0.2] * 3)) == pytest.approx(expected)


def test_placeholders(bias):
    text = frame(f"{MACE} virial={iso(-10)} MACE_stress={iso(1.3)}")
    text += frame(f"{MACE} virial=0 config_virials_weight=0 MACE_stress={iso(1)}")
    text += frame(f'{MACE} virial="{" -1e6" * 9}" MACE_stress={iso(1)}')
    text += frame("REF_energy=0 config_energy_weight=0")
    assert bias(text) == pytest.approx({"energy": 0.5, "stress": 0.1})


def test_weights_of_atoms(bias):
    text = frame("", force=[0] * 3, nep_force=[1] * 3, atom_force_weight=1)
    assert bias(text.replace("1 1 1 1\n", "9 9 9 0\n", 1)) == {"forces": 1}


@pytest.mark.parametrize(
    "label", ['stress="1 2 3 4 5 6"', 'virial="-10 -20 -30 -40 -50 -60"', 'y_stress="-1 -2 -3 -6 -4 -5"']
)
def test_six_components(bias, label):
    assert bias(frame(f'{label} MACE_stress="1 6 5 6 2 4 5 4 3"'), metric="max") == pytest.approx({"stress": 0})


def test_a_stress_beside_its_virial(bias, refusal):
    reference = frame(f"virial={iso(-10)}")
    assert bias([reference, frame(f"virial={iso(-13.001)} stress={iso(1.3)}")]) == pytest.approx({"stress": 0.1})
    gpumd = frame(f"virial={iso(-13)} stress={iso(-1.3)}")
    assert re.search("contradicts 'virial'.*--pred-stress", refusal([reference, gpumd]))
    assert "--ref-stress" in refusal([gpumd, reference])
    assert bias([reference, gpumd], "--pred-stress virial") == pytest.approx({"stress": 0.1})


@pytest.mark.parametrize(
    ("label", "prediction"),
    [(-1, 1), (160.2177, 1), (-1602.177, 1), (1, 160.2177), (1, -1602177), (1602.177, 160.2177)],
)
def test_stress_of_another_sign_or_unit(bias, refusal, label, prediction):
    text = frame(f"REF_stress={iso(label)} MACE_stress={iso(1.3 * prediction)}")
    convert, keep = re.search("convert with (.*), or score it as it is with (.*)", refusal(text)).groups()
    assert bias(text, convert.split(" or ")[0]) == pytest.approx({"stress": 0.1}, rel=1e-4)
    assert bias(text, keep) == pytest.approx({"stress": (1.3 * prediction - label) / 3})


def test_converting_one_side_of_two(refusal):
    assert "state both" in refusal(frame(f"REF_stress={iso(1)} MACE_stress={iso(1.3)}"), "--ref-stress-unit gpa")


def test_what_is_not_scored_is_named(run):
    text = frame(f'{MACE} MACE_stress={iso(1)} free_energy=1 REF_dipole="1 2 3" calculate_stress=T energy_weight=1')
    _, _, error = run(text + frame(MACE, MACEforces=[1] * 3), "")
    assert error == "not scored: MACE_stress, free_energy, REF_dipole, MACEforces\n"


def single(info, side):
    return frame(info, f'Lattice="{side} 0 0 0 {side} 0 0 0 {side}"', ["Si 0 0 0"])


@pytest.mark.parametrize(
    "atoms",
    [
        single('energy=-1 pbc="F F F"', 2) + single("energy=-1.5", 7),
        single("REF_energy=-1 config_type=IsolatedAtom", 2) + single("REF_energy=0 config_weight=0", 20),
        single("energy=-1", 15),
    ],
)
def test_only_isolated_atoms_give_e0(bias, tmp_path, atoms):
    skewed = frame("energy=-5", 'Lattice="9 0 0 9 2 0 0 0 9"', ["Si 0 0 0"])
    (tmp_path / "e0.XYZ").write_text(single("energy=-5", 2.5) + skewed + atoms + frame("energy=-9"))
    assert bias(frame(MACE), f"--e0 {tmp_path}/e0.XYZ", "rel_rmse") == {"energy": 0.5}


def test_unclear_e0(refusal, tmp_path):
    (tmp_path / "crystal.xyz").write_text(single("energy=-5", 2.5))
    assert "no isolated atoms" in refusal(frame(MACE), f"--e0 {tmp_path}/crystal.xyz")
    (tmp_path / "spins.xyz").write_text(single("energy=-1", 15) + single("energy=-2", 15))
    assert "Si atoms of energy -2.0 and -1.0" in refusal(frame(MACE), f"--e0 {tmp_path}/spins.xyz")


def test_e0_is_fitted_to_labels_only(bias):
    text = frame(MACE) + frame("REF_energy=-8 MACE_energy=-7") + frame("MACE_energy=9") + frame(f"{MACE} weight=0")
    assert bias(text, "--e0 average", "rel_rmse") == pytest.approx({"energy": 0.5})


@pytest.mark.parametrize(
    ("name", "pack"),
    [("A.XYZ.GZ", gzip.compress), ("a.extxyz.Bz2", bz2.compress), ("a.xz", lzma.compress)]
    + [(name, bytes) for name in ("OUTCAR.xyz", "quip.out", "a@1.txt", "frames")],
)
def test_xyz_under_any_name(bias, tmp_path, name, pack):
    (tmp_path / name).write_bytes(pack(frame(MACE).encode()))
    assert bias([tmp_path / name]) == {"energy": 0.5}


def test_a_pipe(bias, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_text, args=[frame(MACE)], daemon=True).start()
    assert bias([tmp_path / "pipe"], "--e0 average") == {"energy": 0.5}


@pytest.mark.parametrize("ending", ["traj", "TRAJ", "db", "DB", "json"])
def test_other_formats(bias, tmp_path, ending):
    (tmp_path / "a.xyz").write_text(frame(f"energy=-3.0 stress={iso(1.3)}", forces=[2] * 3) * 2)
    ase.io.write(tmp_path / f"a.{ending.lower()}", ase.io.read(tmp_path / "a.xyz", ":"))
    path = (tmp_path / f"a.{ending.lower()}").rename(tmp_path / f"b.{ending}")
    reference = frame(f"energy=-4 stress={iso(1)}", forces=[1] * 3) * 2
    assert bias([reference, path]) == pytest.approx({"energy": 0.5, "forces": 1, "stress": 0.1})


def test_keys_and_data_of_a_database(bias, tmp_path):
    forces = {"REF_forces": np.zeros((2, 3)), "MACE_forces": np.ones((2, 3))}
    ase.db.connect(tmp_path / "a.db").write(
        ase.Atoms("Si2"), REF_energy=-4, MACE_energy=-3, config_type="a", data=forces
    )
    assert bias([tmp_path / "a.db"]) == {"energy": 0.5, "forces": 1, "a/energy": 0.5, "a/forces": 1}


@pytest.mark.parametrize("name", ["a.csv", "a.npz", "a.md", "a.traj", "a.db", "a.json", "a.xyz", "a.gz", "a"])
@pytest.mark.parametrize("content", [b"energy,forces\n1,2\n", b"\x89\xff\x00\x01" * 9])
def test_any_other_file(refusal, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert "must be extended XYZ" in refusal([tmp_path / name])
