"""Times whole processes, start-up included, against each package's own command. Each needs its environment.

python benchmarks/whole_commands.py sevennet FILE.xyz --frames 24
python benchmarks/whole_commands.py mace FILE.xyz --frames 1000
python benchmarks/whole_commands.py mace-training FILE.xyz --frames 200

With --ours, only fuseval's command runs; compare its memory at two values of --frames.
"""

import argparse
import copy
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import ase.io
import numpy as np

PROGRAMS = Path(sys.executable).parent
EVAL = [sys.executable, "-m", "fuseval", "eval", "--device=cpu", "--write=ours.xyz"]
RESULTS = re.compile(r"^(?:\w+_mae|.*Epoch \d+:|.*Loaded .* model from epoch|.*error table|.*Done).*", re.MULTILINE)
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


class Run(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float
    output: str


def timed(command, source):
    """Run it in a folder of its own."""
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+") as log:
        Path(folder, "in.xyz").symlink_to(source)
        begin = time.perf_counter()
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - begin
        log.seek(0)
        output = log.read()
    if status:
        sys.exit(output[-4000:])
    return Run(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, output)


def main():
    cases = {"sevennet": sevennet, "mace": mace, "mace-training": mace_training}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    parser.add_argument("file")
    parser.add_argument("--frames", type=int, help="spread evenly over the file (default: all)")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--ours", action="store_true", help="leave out the package's own command")
    options = parser.parse_args()
    images = ase.io.read(options.file, ":")
    chosen = np.linspace(0, len(images) - 1, options.frames or len(images)).round().astype(int)
    images = [copy.deepcopy(images[index]) for index in chosen]
    for atoms in images if options.case != "sevennet" else ():
        atoms.info["REF_energy"] = atoms.get_potential_energy()
        atoms.arrays["REF_forces"] = atoms.get_forces()
        atoms.calc = None
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ase.io.write(folder / "in.xyz", images)
        commands = dict(zip(("theirs", "ours"), cases[options.case](folder), strict=True))
        runs = {side: [] for side in commands if side == "ours" or not options.ours}
        for side in [*runs] * options.rounds:
            runs[side].append(timed(commands[side], folder / "in.xyz"))
    seconds = {}
    for side, own in runs.items():
        run = sorted(own)[len(own) // 2]
        seconds[side] = run.seconds
        for line in RESULTS.findall(run.output):
            print(f"{side}: {line}")
        print(f"{side}: {run.seconds:.1f} s, {run.cpu_seconds:.1f} s of CPU time, {run.megabytes:.0f} MB at most")
    if not options.ours:
        print(f"{options.case}, {len(images)} frames: {seconds['theirs'] / seconds['ours']:.2f}x")


if __name__ == "__main__":
    main()
