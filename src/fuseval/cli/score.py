"""`fuseval score`: predictions against references, from extended XYZ files."""

import argparse
import importlib
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor
from tqdm import tqdm

from ..atomistic.batches import complete
from ..atomistic.conventions import CONVENTIONS, MECHANICAL
from ..atomistic.e0 import FITTED, build_e0_lookup
from ..atomistic.metrics import metrics_by_target
from ..atomistic.structures import Structures
from ..atomistic.summary import summarise
from ..atomistic.tally import Origin, Tally, Totals
from ..integrations.extxyz import Pairing, frames
from ..integrations.labels import choose_names, composition, read, stacked, values_of

_FRAMES = 256  # scored at a time


def run(options: argparse.Namespace) -> None:
    given = {
        side: {target: key for target in MECHANICAL if (key := getattr(options, f"{short}_{target}"))}
        for side, short in (("reference", "ref"), ("prediction", "pred"))
    }
    if options.plot:
        importlib.import_module("fuseval.report.plots")  # a missing matplotlib shows now, not after the reading
    metrics = metrics_by_target([name.strip() for name in options.metrics.split(",")], MECHANICAL)
    per_atom, keep_pairs, table = not options.total_energy, bool(options.plot), _e0(options, given["reference"])
    tally = Tally.for_metrics(metrics, table, per_atom, options.fit_residual, keep_pairs)
    pairing, by = Pairing(options.reference, options.prediction, given), options.by or "config_type"

    stream = iter(tqdm(pairing, "scoring", unit=" frames", delay=1, leave=False, disable=None))
    for number, chunk in enumerate(iter(lambda: list(itertools.islice(stream, _FRAMES)), [])):
        images, labels, predictions = zip(*chunk, strict=True)
        fields = composition(images) | stacked(images, labels)
        complete(fields, CONVENTIONS["xnn"])
        tally.origins.append(Origin(number, len(images), None, [atoms.info.get(by) for atoms in images]))
        tally.add(Structures(None, fields, CONVENTIONS["xnn"]), stacked(images, predictions))

    targets = [target for target in pairing.targets() if metrics[target]]
    report = summarise(
        Totals([tally.close()]), {t: metrics[t] for t in targets}, by, per_atom, options.fit_residual, keep_pairs
    )
    if options.by and "group" not in report.breakdowns:
        raise ValueError(f"no frame has the key {by!r} to group by; they have {', '.join(pairing.keys)}")
    notes = [
        f"{t}: {', '.join(pairing.used['prediction', t])} against {', '.join(pairing.used['reference', t])}"
        for t in targets
    ]
    notes += [f"{target}: not scored, as it has no predictions" for target in pairing.unpredicted]
    notes += [f"Values are in the files' units; energies are {'per atom' if per_atom else 'totals'}."]
    if options.plot:
        report.plot(options.plot, "parity")
    print(*notes, "", sep="\n", file=sys.stderr if options.json else sys.stdout)
    print(report.to_json() if options.json else report)


def _e0(options: argparse.Namespace, given: dict[str, str]) -> Tensor | None:
    def energies(path: str) -> Iterator[dict[str, Any]]:
        for atoms in frames(path):
            values = values_of(atoms)
            names = choose_names(values, "reference", {target: key for target, key in given.items() if key in values})
            energy = read(atoms, values, names).get("energy")
            yield {"atomic_numbers": atoms.numbers, "energy": None if energy is None else energy.item()}

    if options.e0 is None or options.e0.lower() in FITTED or options.e0.lstrip().startswith("{"):
        return build_e0_lookup(options.e0, dataset=energies(options.reference))
    if not Path(options.e0).exists():
        raise ValueError(f"--e0 is {options.e0!r}, which is no file; it may also be 'average' or a dict")
    if options.e0.endswith(".json"):
        return build_e0_lookup(Path(options.e0).read_text(encoding="utf-8-sig"))
    isolated = [structure for structure in energies(options.e0) if len(structure["atomic_numbers"]) == 1]
    if not isolated:
        raise ValueError(f"{options.e0} holds no isolated atoms")
    return build_e0_lookup("average", dataset=isolated)
