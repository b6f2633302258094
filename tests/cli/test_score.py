import gzip
import json

import pytest

from fuseval.cli.main import main

STRESS = [0.1, 0.6, 0.5, 0.6, 0.2, 0.4, 0.5, 0.4, 0.3]


def frame(*sides, info="config_type=bulk", x=1.0, element="H"):
    """A frame of two atoms, the first fixed. Each side is (energy, forces, stress) names and an error to add."""
    columns, rows = "species:S:1:pos:R:3:move_mask:L:1", ["O 0 0 0 F", f"{element} {x} 0 0 T"]
    for energy, forces, stress, error in sides:
        values = [(value + error) * (-24 if "virial" in stress else 1) for value in STRESS]
        info += f' {energy}={-3 + error} {stress}="{" ".join(map(str, values))}"'
        columns += f":{forces}:R:3"
        rows = [f"{row} {1 + error} {2 + error} {3 + error}" for row in rows]
    return "\n".join(["2", f'Lattice="2 0 0 0 -3 0 0 0 4" Properties={columns} {info} pbc="T T T"', *rows, ""])


PLAIN, WRONG = ("energy", "forces", "stress", 0), ("energy", "forces", "stress", 0.5)
REF, MACE = ("REF_energy", "REF_forces", "REF_stress", 0), ("MACE_energy", "MACE_forces", "MACE_stress", 0.5)
EXPECTED = {"energy_mae": 0.25, "forces_mae": 0.5, "stress_mae": 0.5}


@pytest.fixture
def score(tmp_path, capsys):
    def run(*files, options=(), status=0):
        paths = [tmp_path / f"{number}.xyz{'.gz' * isinstance(text, bytes)}" for number, text in enumerate(files)]
        for path, text in zip(paths, files, strict=True):
            path.write_bytes(text if isinstance(text, bytes) else text.encode())
        assert main(["score", *map(str, paths), "--json", "--metrics", "mae", *options]) == status
        out, error = capsys.readouterr()
        if status:
            assert error.count("\n") == 1 and not out
            return error
        return {key: value for key, value in json.loads(out)["metrics"].items() if options or "/" not in key}

    return run


@pytest.mark.parametrize(
    "names", [PLAIN, REF, ("dft_energy", "dft_forces", "dft_virial", 0), ("energy", "force", "virial", 0)]
)
def test_label_names_and_fixed_atoms(score, names):
    reference = frame(names, info='free_energy=7 cut_off_energy="650 eV" calculate_stress=T config_energy_weight=2')
    for files in [(reference, frame(WRONG)), (frame(names, MACE),), (reference, frame(REF, MACE))]:
        assert score(*files) == pytest.approx(EXPECTED)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "\n" + text.replace("\n2\n", "\n\n2\n") + "\n\n",
        lambda text: gzip.compress(text.rstrip().encode()),
    ],
)
def test_files_as_people_save_them(score, save):
    exact = (*MACE[:3], 0)
    assert score(save(frame(REF, exact) + frame(REF, MACE))) == pytest.approx({k: v / 2 for k, v in EXPECTED.items()})


def test_a_copy_of_a_label_is_not_a_prediction(score):
    assert score(frame(REF), frame(REF, info="energy=-2")) == {"energy_mae": 0.5}


def test_wrapped_positions_are_the_same(score):
    assert score(frame(PLAIN), frame(WRONG, x=3.0)) == pytest.approx(EXPECTED)


def test_options(score, tmp_path):
    text = frame(PLAIN, REF, MACE, info="kind=a") + frame(PLAIN, REF, (*MACE[:3], 1.5), info="kind=b")
    names = [f"--{side}-{t}={prefix}_{t}" for side, prefix in (("ref", "REF"), ("pred", "MACE")) for t in PLAIN[:3]]
    options = [*names, "--by", "kind", "--total-energy", "--e0", "{'H': 1, 'O': 2}", "--plot", str(tmp_path / "p.png")]
    metrics = score(text, options=options)
    assert (metrics["energy_mae"], metrics["b/energy_mae"]) == (1, 1.5) and (tmp_path / "p.png").exists()


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ([frame(WRONG, REF, (*MACE[:3], 1))], [], "energy could be energy or REF_energy; choose with --ref-energy"),
        ([frame(PLAIN), frame(WRONG, (*MACE[:3], 1))], [], "--pred-energy"),
        ([frame(PLAIN) * 2, frame(WRONG)], [], "1.xyz ends before frame 1"),
        ([frame(PLAIN) * 2, frame(WRONG) + frame(WRONG, element="C")], [], "frame 1: the elements differ"),
        ([frame(PLAIN), frame(WRONG, x=1.1)], [], "frame 0: the positions differ"),
        ([frame(PLAIN), "1\n\nH 0 0 0\n"], [], "frame 0: the files have 2 and 1 atoms"),
        ([frame(REF, MACE) + frame(REF)], [], "frame 1 has a reference energy but no prediction"),
        ([frame(REF)], [], "no quantity has both"),
        ([frame(REF, MACE) + "2\n\nH 0 0 0\n"], [], "frame 1: the file ends after 1 of its 2 atoms"),
        ([frame(REF, MACE).replace("REF_energy=-3", "REF_energy=-3eV")], [], "REF_energy is '-3eV'"),
        ([frame(REF, MACE, element="Qq")], [], "frame 0"),
        (["energy,forces\n1,2\n"], [], "expected the number of atoms"),
        ([""], [], "holds no frames"),
        ([frame(REF, MACE)], ["--by", "kind"], "no frame has the key 'kind'"),
        ([frame(REF, MACE)], ["--e0", "{'H': 1}"], "no reference energy for O"),
        ([frame(REF, MACE)], ["--e0", "absent.xyz"], "which is no file"),
        ([frame(REF, MACE)], ["--pred-forces", "F"], "'F'"),
        ([frame(REF, MACE)], ["--metrics", "l1"], "unknown metric"),
    ],
)
def test_bad_input_is_one_line(score, files, options, message):
    assert message in score(*files, options=options, status=1)


def test_the_ethanol_pair(score, data):
    texts = [(data / name).read_text() for name in ("ethanol_100.xyz", "ethanol_100_predicted.xyz")]
    expected = {"energy_mae": 0.2813511, "energy_rmse": 0.3662914, "forces_mae": 10.938829, "forces_rmse": 15.042112}
    options = ["--metrics", "mae,rmse", "--e0", str(data / "ethanol_isolated_atoms.xyz")]
    assert score(*texts, options=options) == pytest.approx(expected, rel=1e-6)


def test_the_table_says_which_names_it_used(data, capsys):
    assert main(["score", *[str(data / "carbon.xyz")] * 2, "--e0", "average"]) == 0
    out = capsys.readouterr().out
    assert "stress: virial against virial" in out and "bulk_cryst" in out
