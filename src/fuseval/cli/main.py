"""Parses the command line, and turns bad input into one line."""

import argparse
import importlib
import sys
from collections.abc import Mapping, Sequence

from .. import __version__
from ..atomistic.conventions import MECHANICAL
from ..integrations.stress import UNITS, unit_name


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="fuseval", description="Fast, exact validation of scientific ML models.")
    top.add_argument("--version", action="version", version=f"fuseval {__version__}")
    commands = top.add_subparsers(dest="command", required=True)

    demo = commands.add_parser("demo", help="train and validate a small flow, a rollout and a potential")
    demo.add_argument("--plots", metavar="DIR", help="write the plots to this folder (needs matplotlib)")
    demo.add_argument("--epochs", type=int, default=12, help="of the flow's training (default: %(default)s)")

    info = commands.add_parser("info", help="name the back ends in use, and why")
    info.add_argument("--check", action="store_true", help="run the kernels and small passes, and compare with torch")
    info.add_argument("--require", choices=["cpp", "triton"], help="fail unless this back end is in use")

    compare = commands.add_parser("compare", help="compare two stored reports, sample by sample")
    compare.add_argument("first", help="a file from Report.to_json or from fuseval score --json")
    compare.add_argument("second", help="the report to subtract from it")
    compare.add_argument("--confidence", type=float, default=0.95, help="of the intervals (default: %(default)s)")
    compare.add_argument("--json", action="store_true", help="print the comparison as JSON")

    score = commands.add_parser("score", help="score predictions in files: extended XYZ, .traj, .db, ... (needs ASE)")
    score.add_argument("reference", help="the labels; or labels and predictions, such as REF_energy and MACE_energy")
    score.add_argument("prediction", nargs="?", help="the predictions, if they have a file of their own")
    _add_scoring_options(score, {"ref": "reference", "pred": "predicted"})

    evaluate = commands.add_parser("eval", help="run trained potentials on a file, and score them (needs ASE)")
    evaluate.add_argument(
        "models",
        nargs="+",
        metavar="MODEL",
        help="a model of MACE, SevenNet, NequIP, Allegro, xnn, CHGNet or MatGL; or module:function, for a calculator",
    )
    evaluate.add_argument("file", metavar="FILE", help="the structures, with their labels in eV and Å")
    evaluate.add_argument("--device", help="such as cpu or cuda:1 (default: a GPU, if there is one)")
    evaluate.add_argument("--head", help="of a model that has several; SevenNet's modality")
    evaluate.add_argument("--write", metavar="FILE", help="keep every frame with its predictions, as extended XYZ")
    evaluate.add_argument("--committee", action="store_true", help="also score the models' mean and their spread")
    _add_scoring_options(evaluate, {"ref": "reference"})
    return top


def _add_scoring_options(command: argparse.ArgumentParser, sides: Mapping[str, str]) -> None:
    add = command.add_argument
    add("--by", metavar="KEY", help="group by this key of the frames (default: config_type, if present)")
    own = "" if "pred" in sides else "'model', "
    add(
        "--e0",
        help=f"reference energies: {own}'average', a dict such as \"{{'H': -13.6}}\", or a file of isolated atoms",
    )
    add("--metrics", default="mae,rmse", help="separated by commas (default: %(default)s)")
    add("--total-energy", action="store_true", help="don't divide energies by the number of atoms")
    add("--fit-residual", action="store_true", help="first fit per-element energies to the energy errors")
    add(
        "--target", action="append", default=[], metavar="NAME[:atom][:WIDTH]", help="also score a quantity of your own"
    )
    add("--units", metavar="UNIT", help="the data's unit of energy, with lengths in Å; eV is shown as meV and GPa")
    add("--plot", metavar="FILE", help="write parity plots (needs matplotlib)")
    output = command.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="print the report as JSON, in the data's units")
    output.add_argument("--format", choices=["text", "markdown", "latex"], default="text", help="of the tables")
    for short, side in sides.items():
        for target in MECHANICAL:
            add(f"--{short}-{target}", metavar="KEY", help=f"the name of the {side} {target}")
        add(f"--{short}", action="append", default=[], metavar="TARGET=KEY", help=f"the name of another {side} target")
        add(f"--{short}-stress-unit", type=unit_name, choices=list(UNITS), help=f"convert the {side} stress from this")
        add(
            f"--{short}-stress-sign",
            type=int,
            choices=[1, -1],
            help=f"-1 if the {side} stress is positive under compression",
        )


def main(arguments: Sequence[str] | None = None) -> int:
    options = parser().parse_args(arguments)
    try:
        status = importlib.import_module(f"fuseval.cli.{options.command}").run(options)
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        print(f"fuseval: error: this needs {package}: pip install {package}", file=sys.stderr)
    except (ValueError, KeyError, OSError, ImportError) as error:
        message = error.args[0] if isinstance(error, KeyError) else error
        print(f"fuseval: error: {' '.join(str(message).split())}", file=sys.stderr)
    except KeyboardInterrupt:
        return 130
    else:
        return status or 0
    return 1
