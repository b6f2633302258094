"""`fuseval score`: predictions against references, from files."""

import argparse
import contextlib
import importlib
import itertools
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ..atomistic.accumulator import Accumulator, Totals
from ..atomistic.batches import complete
from ..atomistic.conventions import CONVENTIONS, MECHANICAL, further_targets, register_target
from ..atomistic.e0 import asks_for_a_fit, build_e0_lookup
from ..atomistic.metrics import NamedMetric, metrics_by_target
from ..atomistic.structures import Origin, Structures
from ..atomistic.summary import summarise
from ..atomistic.units import units_of
from ..integrations.files import side_by_side
from ..integrations.isolated import isolated_energies
from ..integrations.labels import Frame, composition
from ..integrations.pairing import OPTIONS, Pairing, listed, option
from ..integrations.spool import Spool
from ..integrations.stress import Mismatch, StressFormat, StressSums
from ..integrations.survey import Survey
from ..integrations.written import has_ours, two_sides
from ..report import Report
from ..report.tables import Table, formatted

# These stay the same when labels and predictions change places.
_SYMMETRIC = {"mae", "mse", "rmse", "max", "p95", "norm_mae", "norm_rmse", "cosine_error"}


def run(options: argparse.Namespace) -> None:
    scoring = Scoring(options)
    paths = [path for path in (options.reference, options.prediction) if path]
    frames = side_by_side(paths, scoring.by)
    first = next(frames)
    frames = itertools.chain([first], frames)
    ours = len(paths) == 1 and not scoring.named[1] and has_ours(first[0])
    scoring.show(scoring.report(paths, (two_sides(*group) for group in frames) if ours else frames, ours))


class Scoring:
    """The options that `score` and `eval` share. They are checked before any frame is read."""

    def __init__(self, options: argparse.Namespace, from_model: bool = False) -> None:
        self.options = options
        given = vars(options)
        for target in options.target:
            _register(target)
        self.named = [_named(given, side) for side in OPTIONS]
        self.formats = [
            StressFormat(given.get(f"{side}_stress_unit"), given.get(f"{side}_stress_sign")) for side in OPTIONS
        ]
        if options.plot:
            importlib.import_module("fuseval.report.plots")  # a missing matplotlib shows now, not after the reading
        self.metrics = [name.strip() for name in options.metrics.split(",")]
        metrics_by_target(self.metrics, MECHANICAL)
        later = asks_for_a_fit(options.e0) or (from_model and options.e0 == "model")
        self.table = None if later else _given_e0(options.e0, self.named[0].get("energy", []))
        self.per_atom = not options.total_energy
        self.by = options.by or "config_type"
        self.notes: list[str] = []
        self.unscored: list[str] = []

    def require_groups(self, grouped: bool, survey: Survey) -> None:
        if self.options.by and not grouped:
            raise ValueError(f"no frame has the key {self.by!r} to group by; they have {survey.found()}")

    def report(
        self,
        paths: Sequence[str],
        frames: Iterable[Sequence[Frame]],
        ours: bool,
        metrics: Sequence[str] | None = None,
        plot: bool = True,
    ) -> Report:
        """`ours` says that the predictions are those of `fuseval eval`, and so in ASE's units."""
        options = self.options
        formats = self.formats
        if ours and formats[0].unit:
            formats = [formats[0], formats[1]._replace(unit=formats[1].unit or "eV/A3")]
        keep_pairs = bool(options.plot and plot)
        table = self.table
        with contextlib.closing(Spool[Any]()) as spool:
            pairing = Pairing(paths, frames, self.named, self.by, spool, ours)
            self.require_groups(pairing.grouped, pairing.survey)
            chosen = {
                t: names for t, names in metrics_by_target(metrics or self.metrics, pairing.targets).items() if names
            }
            _require_known_sides(pairing, chosen, options.fit_residual, formats)
            if asks_for_a_fit(options.e0) and "energy" in chosen:
                table = build_e0_lookup("average", dataset=_energies(pairing))
            accumulator = Accumulator.for_metrics(chosen, table, self.per_atom, options.fit_residual, keep_pairs)
            totals = _totals(pairing, accumulator, formats)

        chosen = {t: names for t, names in chosen.items() if f"{t}/sums" in totals.columns and totals.sums(t).any()}
        if not chosen:
            raise ValueError(
                f"nothing is left to score: --metrics {options.metrics} does not apply to "
                f"{', '.join(pairing.targets)}, or every label is NaN or has a weight of zero"
            )
        unit = options.units or ("eV" if ours else None)
        converted = any(own.unit for own in formats)
        report = summarise(totals, chosen, self.by, self.per_atom, options.fit_residual, keep_pairs, unit)
        if converted and unit and "stress" in chosen:
            report.units |= units_of("eV", {"stress": chosen["stress"]}, self.per_atom)
        if keep_pairs:
            report.plot(options.plot, "parity")
        self.unscored = pairing.unscored(list(chosen))
        self.notes = [_names_used(pairing, target) for target in chosen]
        where = f"The data are in {unit} and Å" if unit else "Values are in the files' units"
        where += ", but stress is in eV/A3" * (converted and not ours)
        self.notes += [f"{where}; energies are {'per atom' if self.per_atom else 'totals'}."]
        return report

    def formatted(self, tables: Sequence[Table]) -> str:
        return formatted(tables, self.options.format)

    def show(self, report: Report) -> None:
        self.print(report.to_json() if self.options.json else self.formatted(report.tables()))

    def print(self, text: str) -> None:
        """With the notes on the last report, which stay out of any output that a program reads."""
        if self.unscored:
            print(f"not scored: {', '.join(self.unscored)}", file=sys.stderr)
        for_people = self.options.format == "text" and not self.options.json
        print(*self.notes, "", sep="\n", file=sys.stdout if for_people else sys.stderr)
        print(text)


def _register(text: str) -> None:
    match = re.fullmatch(r"(?P<name>[^:]+)(?P<atom>:atom)?(?::(?P<width>\d+))?", text)
    if match is None:
        raise ValueError(f"--target is {text!r}; expected NAME, NAME:WIDTH, NAME:atom or NAME:atom:WIDTH")
    register_target(match["name"].lower(), bool(match["atom"]), int(match["width"] or 1))


def _named(given: Mapping[str, Any], side: str) -> dict[str, list[str]]:
    """The keys that the user chose for one side, by target."""
    named = {target: given.get(f"{side}_{target}") for target in MECHANICAL}
    for text in given.get(side, ()):
        target, _, keys = text.partition("=")
        known = [*MECHANICAL, *further_targets()]
        if target not in known or not keys:
            raise ValueError(f"--{side} is {text!r}; expected TARGET=KEY, for {', '.join(known)} or a --target")
        named[target] = keys
    return {target: keys.split(",") for target, keys in named.items() if keys}


def _given_e0(e0: str | None, names: list[str]) -> Tensor | None:
    if e0 is None or e0.lstrip().startswith("{"):
        return build_e0_lookup(e0)
    if not Path(e0).exists():
        raise ValueError(f"--e0 is {e0!r}, which is no file; it may also be 'average' or a dict")
    if e0.lower().endswith(".json"):
        try:
            return build_e0_lookup(Path(e0).read_text(encoding="utf-8-sig"))
        except (ValueError, TypeError) as error:
            raise ValueError(f"{e0} does not hold a number for each element: {error}") from error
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
        if dependent and pairing.sides[target].guessed(target):
            raise ValueError(
                f"{dependent[0]} depends on whether {listed(pairing.labels[target])} or "
                f"{listed(pairing.predictions[target])} is the reference; choose with {option(0, target)}"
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
    if pairing.sides[target].guessed(target):
        return f"{note} (which of them is the reference is a guess)"
    if pairing.survey.copies(pairing.predictions[target][0], pairing.labels[target]):
        return f"{note} (equal on every frame: is the prediction a copy of the label?)"
    return note
