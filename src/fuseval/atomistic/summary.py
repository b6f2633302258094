"""From a pass's totals to its metrics and report."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..ops import error_stats
from ..ops.scoring.error_stats import ErrorStats, merged
from ..report import Measure, Report
from .accumulator import Totals
from .conventions import TARGETS
from .e0 import compositions
from .elements import SYMBOLS
from .metrics import FORMULAS, NamedMetric, formula_name
from .pairs import scored
from .units import Units, units_of


def _constant(value: float, _: np.ndarray) -> float:
    return value


@np.errstate(all="ignore")
def summarise(
    totals: Totals,
    metrics: Mapping[str, Sequence[NamedMetric]],
    groups: Any,
    per_atom: bool,
    fit_residual: bool,
    keep_pairs: bool,
    units: Units = None,
) -> Report:
    report = Report({}, {}, totals.indices())
    report.captions = {"energy": "energy per atom"} if per_atom else {}
    report.units = units_of(units, metrics, per_atom)
    members = _members(groups, totals, report.indices)
    by_group: dict[str, dict[str, float]] = {name: {} for name in members}
    by_element: dict[int, dict[str, float]] = {}
    for target, chosen in metrics.items():
        sums, pairs = totals.sums(target), totals.pairs(target)
        if not sums[:, 0].any():
            raise ValueError(
                f"{target} was never scored: no batch had both a label for it and a prediction of it. "
                f"The batch and the model's result each need the key {target!r}, or the one that convention= names; "
                "fuseval takes no gradients itself. Or leave it out of targets=."
            )
        if target == "energy" and fit_residual and pairs:
            sums, report.residual_energies = _without_residual(totals, pairs, per_atom)
        stats, (of_atoms, width, _) = ErrorStats(*sums.T), TARGETS[target]
        labels = int(np.ceil(stats.components / width).sum())
        report.counts[target] = {
            "scored": labels,
            "skipped": int(totals.atoms.sum() if of_atoms else len(sums)) - labels,
        }
        flat = pairs and scored(*pairs)
        if flat and keep_pairs:
            report.pairs[target] = flat[0].double().numpy(), flat[1].double().numpy()
            if members:
                report.pair_groups[target] = _runs(members, stats.components)
        present = {group: where for group, where in members.items() if stats.components[where].any()}
        elements = totals.columns.get(f"{target}/elements")
        each = None if elements is None else ErrorStats(*merged(elements).numpy().T)

        for metric in chosen:
            key = f"{target}_{metric.name}"
            formula = formula_name(metric)
            if formula:
                measure = FORMULAS[formula](stats)
                for group, where in present.items():
                    by_group[group][key] = measure.value(where)
                if each is not None:
                    for z in (np.flatnonzero(each.components[1:-1]) + 1).tolist():
                        by_element.setdefault(z, {})[key] = FORMULAS[formula](each).value(slice(z, z + 1))
            else:
                assert flat
                measure = Measure(functools.partial(_constant, metric.value(*flat)), [stats.components], False)
                for group, where in present.items():
                    picks = torch.from_numpy(_spans(stats.components.astype(np.int64), where))
                    by_group[group][key] = metric.value(flat[0][picks], flat[1][picks])
            report.measures[key], report.metrics[key] = measure, measure.value()

    if "loss" in totals.columns:
        losses = totals.columns["loss"].double().numpy()[totals.order]
        report.metrics["loss"] = float(losses.mean())
        # A batch's loss says nothing of its structures one by one.
        constant = functools.partial(_constant, report.metrics["loss"])
        report.measures["loss"] = Measure(constant, [np.ones_like(losses)], False)
    report.metrics |= {f"{group}/{key}": value for group, values in by_group.items() for key, value in values.items()}
    parts = {"group": by_group, "element": {SYMBOLS[z]: by_element[z] for z in sorted(by_element)}}
    report.breakdowns = {kind: part for kind, part in parts.items() if part}
    return report


def _members(groups: Any, totals: Totals, indices: np.ndarray) -> dict[str, np.ndarray]:
    """Each group's structures, by their position in the pass. A label of None is in no group."""
    if groups is None:
        return {}
    if isinstance(groups, str):
        labels = [label for origin in totals.origins for label in origin.groups]
    elif indices.max() >= len(groups) or (totals.origins[0].indices is None and len(groups) != len(indices)):
        raise ValueError(f"groups has {len(groups)} labels for {max(len(indices), indices.max() + 1)} structures.")
    else:
        every = groups.tolist() if hasattr(groups, "tolist") else groups
        labels = [every[index] for index in indices.tolist()]
    members: dict[str, list[int]] = {}
    for position, label in enumerate(labels):
        if label is not None:
            members.setdefault(str(label), []).append(position)
    return {name: np.array(members[name]) for name in sorted(members)}


def _runs(members: Mapping[str, np.ndarray], components: np.ndarray) -> list[tuple[str | None, int]]:
    """The group of each structure that has pairs, and how many it has."""
    names = {position: name for name, positions in members.items() for position in positions.tolist()}
    return [(names.get(position), int(count)) for position, count in enumerate(components.tolist()) if count]


def _spans(lengths: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """The indices of the chosen spans, in an array that is made of spans of these lengths."""
    own = lengths[chosen]
    return np.arange(own.sum()) + np.repeat(lengths.cumsum()[chosen] - own.cumsum(), own)


def _without_residual(
    totals: Totals, pairs: tuple[Tensor, Tensor], per_atom: bool
) -> tuple[np.ndarray, dict[str, float]]:
    """Take from the predictions, in place, the per-element energies that fit their errors best."""
    found = totals.columns["energy/found"].numpy()[totals.order]
    numbers = totals.in_order(totals.columns["numbers"], totals.columns["atoms"].numpy())
    species, matrix = compositions(numbers.numpy(), totals.atoms)
    matrix = (matrix / totals.atoms[:, None] if per_atom else matrix)[found]
    errors = (pairs[0] - pairs[1]).numpy()[:, 0]
    usable = np.isfinite(errors)
    energies = np.linalg.lstsq(matrix[usable], errors[usable], rcond=None)[0]
    pairs[0].sub_(torch.from_numpy(matrix @ energies)[:, None])
    sums = error_stats(*pairs, group=torch.from_numpy(np.flatnonzero(found)), groups=len(found))
    return sums.numpy(), dict(zip((SYMBOLS[z] for z in species), energies.tolist(), strict=True))
