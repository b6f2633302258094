"""Times whole processes, start-up included, against each package's own command. Each needs its environment.

python benchmarks/whole_commands.py sevennet FILE.xyz --frames 24
python benchmarks/whole_commands.py mace FILE.xyz --frames 1000
python benchmarks/whole_commands.py mace-training FILE.xyz --frames 200
"""

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ase.io
import numpy as np

PROGRAMS = Path(sys.executable).parent
EVAL = [sys.executable, "-m", "fuseval", "eval", "--device=cpu", "--write=ours.xyz"]
TRAINING = [
    *("--name=run", "--train_file=in.xyz", "--E0s=average", "--device=cpu", "--default_dtype=float32"),
    *("--hidden_irreps=32x0e+32x1o", "--r_max=5", "--batch_size=8", "--valid_batch_size=8", "--plot=False"),
]


def sevennet(folder):
    own = [PROGRAMS / "sevenn", "inference", "7net-0", "in.xyz", "--device=cpu", "--output=out"]
    return own, [*EVAL, "7net-0", "in.xyz"]


def mace(folder):
    """A model of MACE's default size and precision, after one step of training."""
    ase.io.write(folder / "few.xyz", ase.io.read(folder / "in.xyz", ":")[::100])
    options = ["--name=run", "--train_file=few.xyz", "--E0s=average", "--device=cpu", "--max_num_epochs=1"]
    options += ["--batch_size=2", "--valid_fraction=0.3", "--plot=False"]
    subprocess.run([PROGRAMS / "mace_run_train", *options], cwd=folder, check=True, capture_output=True)
    own = [PROGRAMS / "mace_eval_configs", "--configs=in.xyz", f"--model={folder}/run.model", "--output=theirs.xyz"]
    return own, [*EVAL, folder / "run.model", "in.xyz"]


def mace_training(folder):
    options = [*TRAINING, "--max_num_epochs=4", "--valid_fraction=0.3"]
    return [PROGRAMS / "mace_run_train", *options], [sys.executable, "-m", "fuseval.integrations.mace", *options]


def timed(command, source):
    """The seconds and the output, in a folder of its own."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "in.xyz").symlink_to(source)
        begin = time.perf_counter()
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        seconds = time.perf_counter() - begin
    if result.returncode:
        sys.exit(result.stdout[-2000:] + result.stderr[-2000:])
    return seconds, result.stdout


def main():
    cases = {"sevennet": sevennet, "mace": mace, "mace-training": mace_training}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    parser.add_argument("file")
    parser.add_argument("--frames", type=int, help="spread evenly over the file (default: all)")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    images = ase.io.read(options.file, ":")
    images = [images[i] for i in np.linspace(0, len(images) - 1, options.frames or len(images)).round().astype(int)]
    for atoms in images if options.case != "sevennet" else ():
        atoms.info["REF_energy"] = atoms.get_potential_energy()
        atoms.arrays["REF_forces"] = atoms.get_forces()
        atoms.calc = None
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ase.io.write(folder / "in.xyz", images)
        runs = [timed(command, folder / "in.xyz") for command in cases[options.case](folder) * options.rounds]
    for side, (_, output) in zip(("theirs", "ours"), runs, strict=False):
        lines = re.findall(r"^(?:\w+_mae|.*Epoch \d+:|.*Loaded .* model from epoch).*", output, re.MULTILINE)
        print(*(f"{side}: {line}\n" for line in lines), sep="", end="")
    theirs, ours = (statistics.median(seconds for seconds, _ in runs[side::2]) for side in (0, 1))
    print(f"{options.case}, {len(images)} frames: theirs {theirs:.1f} s, ours {ours:.1f} s, {theirs / ours:.2f}x")


if __name__ == "__main__":
    main()
