"""`fuseval score`: predictions against references, from files."""

import argparse
import importlib
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ..atomistic.accumulator import Accumulator, Totals
from ..atomistic.batches import complete
from ..atomistic.conventions import CONVENTIONS, MECHANICAL
from ..atomistic.e0 import FITTED, build_e0_lookup
from ..atomistic.metrics import NamedMetric, metrics_by_target
from ..atomistic.structures import Origin, Structures
from ..atomistic.summary import summarise
from ..integrations.isolated import isolated_energies
from ..integrations.labels import composition
from ..integrations.pairing import OPTIONS, Pairing, listed
from ..integrations.stress import Mismatch, StressFormat, StressSums

# These stay the same when labels and predictions change places.
_SYMMETRIC = {"mae", "mse", "rmse", "max", "p95", "norm_mae", "norm_rmse", "cosine_error"}


def run(options: argparse.Namespace) -> None:
    given = vars(options)
    named = [
        {target: names.split(",") for target in MECHANICAL if (names := given[f"{side}_{target}"])} for side in OPTIONS
    ]
    formats = [StressFormat(given[f"{side}_stress_unit"], given[f"{side}_stress_sign"]) for side in OPTIONS]
    if options.plot:
        importlib.import_module("fuseval.report.plots")  # a missing matplotlib shows now, not after the reading
    metrics = metrics_by_target([name.strip() for name in options.metrics.split(",")], MECHANICAL)
    fitted = options.e0 is not None and options.e0.lower() in FITTED
    table = None if fitted else _given_e0(options.e0, named[0].get("energy", []))
    per_atom = not options.total_energy
    keep_pairs = bool(options.plot)
    by = options.by or "config_type"

    with tempfile.TemporaryFile() as spool:
        pairing = Pairing([path for path in (options.reference, options.prediction) if path], named, by, spool)
        if options.by and not pairing.grouped:
            raise ValueError(f"no frame has the key {by!r} to group by; they have {pairing.found()}")
        metrics = {target: metrics[target] for target in pairing.targets if metrics[target]}
        _require_known_sides(pairing, metrics, options.fit_residual, formats)
        if fitted and "energy" in metrics:
            table = build_e0_lookup("average", dataset=_energies(pairing))
        accumulator = Accumulator.for_metrics(metrics, table, per_atom, options.fit_residual, keep_pairs)
        totals = _totals(pairing, accumulator, formats)

    metrics = {target: names for target, names in metrics.items() if totals.sums(target).any()}
    if not metrics:
        raise ValueError(
            f"nothing is left to score: --metrics {options.metrics} does not apply to {', '.join(pairing.targets)}, "
            "or every label is NaN or has a weight of zero"
        )
    report = summarise(totals, metrics, by, per_atom, options.fit_residual, keep_pairs)
    if options.plot:
        report.plot(options.plot, "parity")
    if unscored := pairing.unscored(list(metrics)):
        print(f"not scored: {', '.join(unscored)}", file=sys.stderr)
    notes = [_names_used(pairing, target) for target in metrics]
    converted = ", but stress is in eV/A3" if any(own.unit for own in formats) else ""
    notes += [f"Values are in the files' units{converted}; energies are {'per atom' if per_atom else 'totals'}."]
    print(*notes, "", sep="\n", file=sys.stderr if options.json else sys.stdout)
    print(report.to_json() if options.json else report)


def _given_e0(e0: str | None, names: list[str]) -> Tensor | None:
    if e0 is None or e0.lstrip().startswith("{"):
        return build_e0_lookup(e0)
    if not Path(e0).exists():
        raise ValueError(f"--e0 is {e0!r}, which is no file; it may also be 'average' or a dict")
    if e0.lower().endswith(".json"):
        return build_e0_lookup(Path(e0).read_text(encoding="utf-8-sig"))
    return build_e0_lookup(isolated_energies(e0, names))


def _energies(pairing: Pairing) -> Iterator[dict[str, Any]]:
    for chunk in pairing:
        if "energy" in chunk.labels:
            structures = np.split(chunk.numbers, np.cumsum(chunk.counts)[:-1])
            for numbers, energy in zip(structures, chunk.labels["energy"].ravel().tolist(), strict=True):
                yield {"atomic_numbers": numbers, "energy": energy}


def _require_known_sides(
    pairing: Pairing, metrics: Mapping[str, Sequence[NamedMetric]], fit_residual: bool, formats: Sequence[StressFormat]
) -> None:
    for target, names in metrics.items():
        dependent = [name for name, _ in names if name.lower() not in _SYMMETRIC]
        dependent += ["--fit-residual"] * (fit_residual and target == "energy")
        dependent += ["the conversion of units"] * (target == "stress" and any(own.unit for own in formats))
        if dependent and pairing.sides.guessed(target):
            raise ValueError(
                f"{dependent[0]} depends on whether {listed(pairing.labels[target])} or "
                f"{listed(pairing.predictions[target])} is the reference; choose with --ref-{target}"
            )


def _totals(pairing: Pairing, accumulator: Accumulator, formats: Sequence[StressFormat]) -> Totals:
    stress = StressSums()
    for number, chunk in enumerate(pairing):
        if "stress" in accumulator.targets and "stress" in chunk.labels.keys() & chunk.predictions:
            chunk.labels["stress"] *= formats[0].factor()
            chunk.predictions["stress"] *= formats[1].factor()
            stress.add(chunk.labels["stress"].numpy(), chunk.predictions["stress"].numpy())
        fields = composition(chunk.numbers, chunk.counts) | chunk.labels
        complete(fields, CONVENTIONS["xnn"])
        origin = Origin(number, len(chunk.counts), None, chunk.groups)
        accumulator.add(Structures(None, fields, CONVENTIONS["xnn"], [origin]), chunk.predictions)
    if mismatch := stress.mismatch(*formats):
        raise ValueError(f"{mismatch}; {_way_out(mismatch, formats)}")
    return Totals([accumulator.close()])


def _way_out(mismatch: Mismatch, formats: Sequence[StressFormat]) -> str:
    """The options that remove a mismatch. A sign goes with the foreign unit, if there is one."""
    if mismatch.other_unit and any(own.unit for own in formats):
        return "this is after converting, so state both --ref-stress-unit and --pred-stress-unit"
    units = zip(OPTIONS, mismatch.units, strict=True)
    foreign = {side: unit for side, unit in units if mismatch.other_unit and unit != "eV/A3"}
    convert = [f"--{side}-stress-unit {unit}" for side, unit in foreign.items()]
    keep = [f"--{side}-stress-unit eV/A3" for side in OPTIONS if foreign]
    if mismatch.other_sign:
        convert.append(" or ".join(f"--{side}-stress-sign -1" for side in foreign or OPTIONS))
        keep.append("--ref-stress-sign 1")
    return f"convert with {' '.join(convert)}, or score it as it is with {' '.join(keep)}"


def _names_used(pairing: Pairing, target: str) -> str:
    note = f"{target}: {listed(pairing.predictions[target])} against {listed(pairing.labels[target])}"
    if pairing.sides.guessed(target):
        return f"{note} (which of them is the reference is a guess)"
    if pairing.survey.copies(pairing.predictions[target][0], pairing.labels[target]):
        return f"{note} (equal on every frame: is the prediction a copy of the label?)"
    return note
