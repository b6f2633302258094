"""Lines a model's outputs up with a batch's labels."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops import atomization
from ..ops.fallback import float64_home
from ..runtime.loading import delivered
from .batches import OURS, as_tensor, complete, counts_of, fields_of, numbers_of, owner_of
from .conventions import TARGETS, Convention, convention_of, find, target_list
from .e0 import e0_table, require_e0


class Pair(NamedTuple):
    """`(rows, width)` values, a row per atom or per structure."""

    target: str
    prediction: Tensor
    label: Tensor
    keep: Tensor | None  # (rows,); None keeps all
    missing: Tensor | None = None  # for `require_e0`

    def unscored_as_nan(self) -> Tensor:
        return self.label if self.keep is None else self.label.where(self.keep[:, None], torch.nan)


def scored(prediction: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
    """The flat pairs whose label is not NaN."""
    prediction, label = prediction.reshape(-1), label.reshape(-1)
    if not label.is_cpu or math.isnan(label.sum()):
        keep = ~label.isnan()
        return prediction[keep], label[keep]
    return prediction, label


def _beside(like: Tensor, name: str, value: Any, atom_axes: int | None = None) -> Tensor:
    """A tensor as it is. A list or an array has not moved with its batch, so it goes to the device of `like`."""
    if isinstance(value, Tensor):
        return value
    return delivered(as_tensor(name, value, atom_axes), like.device, torch.float64)


def _rows(what: str, value: Tensor, target: str, rows: int, convention: Convention) -> Tensor:
    """`value` as `(rows, width)`, with a stress in nine components and ASE's sign. Nothing is broadcast."""
    value = value.detach() if value.requires_grad else value
    width, shape = TARGETS[target].width, value.shape
    voigt = width == 9 and value.numel() == 6 * rows > 0
    stacked = len(shape) < 2 or shape[0] == rows or (width == 9 and shape == (3 * rows, 3))
    if not (stacked and (voigt or value.numel() == rows * width)):
        unit = "atoms" if TARGETS[target].per_atom else "structures"
        raise ValueError(
            f"the {what} {target} has shape {tuple(shape)}; expected {width} value(s) for each of {rows} {unit}."
        )
    if voigt:
        components = dict(zip(map(frozenset, convention.voigt), value.reshape(rows, 6).unbind(1), strict=True))
        value = torch.stack([components[frozenset(a + b)] for a in "xyz" for b in "xyz"], 1)
    value = value if shape == (rows, width) else value.reshape(rows, width)
    value = value if value.is_floating_point() else value.float()
    return -value if target == "stress" and convention.stress_sign < 0 else value


def _read(
    what: str,
    source: Mapping[str, Any],
    keys: Mapping[str, str],
    target: str,
    fields: Mapping[str, Any],
    convention: Convention,
) -> Tensor | None:
    """A target's values from the labels or the outputs; virials from the stress if there are none."""
    per_atom, width, _ = TARGETS[target]
    index = (owner_of if per_atom else counts_of)(fields, convention)
    rows = index.shape[0]
    if (value := source.get(keys.get(target, target))) is not None:
        atom_axes = 1 if width == 1 else 2
        value = _beside(index, f"the {what} {target}", value, atom_axes if per_atom else None)
        if rows == 0 or value.numel():
            return _rows(what, value, target, rows, convention)
    if target == "virials" and (cell := find(fields, convention.cell)):
        stress = _read(what, source, keys, "stress", fields, convention)
        cells = _beside(index, cell, fields[cell]).detach().reshape(rows, -1)
        if cells.shape[1] == 9:
            a, b, c = cells.split(3, 1)
            cells = (a * torch.linalg.cross(b, c)).sum(1, keepdim=True)
        return None if stress is None else -stress * cells.abs()
    return None


def predictions(
    out: Any, fields: Mapping[str, Any], convention: Convention, targets: Sequence[str]
) -> dict[str, Tensor]:
    """The targets that the model's output holds."""
    if not hasattr(out, "keys"):
        raise TypeError(
            f"the model returned a {type(out).__name__}; expected a dict such as {{'energy': ..., 'forces': ...}}."
        )
    source = out if isinstance(out, Mapping) else fields_of(out)
    found = {target: _read("predicted", source, convention.outputs, target, fields, convention) for target in targets}
    return {target: value for target, value in found.items() if value is not None}


def _keep(fields: Mapping[str, Any], convention: Convention, label: str) -> Tensor | None:
    """The rows that no mask or zero weight rules out."""

    def nonzero(keys: Sequence[str], index: Tensor, keep: Tensor | None, per_atom: bool) -> Tensor | None:
        rows = index.shape[0]
        for key in keys:
            if (weight := fields.get(key, fields.get(OURS + key))) is not None:
                by_structure = per_atom and isinstance(weight, list | tuple) and len(weight) != rows
                weight = _beside(index, key, weight, 1 if by_structure else None)
                if weight.shape[:1].numel() != rows:
                    raise ValueError(f"{key} has shape {tuple(weight.shape)}; expected {rows} rows.")
                some = weight != 0 if weight.dim() == 1 else (weight != 0).reshape(rows, -1).any(1)
                keep = some if keep is None else keep & some
        return keep

    if label == "virials" and convention.labels.get(label, label) not in fields:
        label = "stress"
    keep = nonzero(convention.weights.get(label, ()), counts_of(fields, convention), None, False)
    if TARGETS[label].per_atom:
        owner = owner_of(fields, convention)
        keep = nonzero(convention.atom_weights.get(label, ()), owner, None if keep is None else keep[owner], True)
    return keep


def paired(
    predicted: Mapping[str, Tensor],
    fields: Mapping[str, Any],
    convention: Convention,
    table: Tensor | None,
    per_atom: bool,
) -> Iterator[Pair]:
    """The predictions that have labels. Energies come in float64, less `table`, and `per_atom` if so asked."""
    for target, prediction in predicted.items():
        label = _read("reference", fields, convention.labels, TARGETS[target].label, fields, convention)
        if label is None:
            continue
        keep = _keep(fields, convention, TARGETS[target].label)
        if target != "energy":
            yield Pair(target, prediction, label, keep)
            continue
        numbers = numbers_of(fields, convention)
        if table is not None and numbers is None:
            raise KeyError(f"atomic_energies needs atomic numbers; the batch has {', '.join(map(repr, fields))}.")
        atoms = counts_of(fields, convention), numbers, owner_of(fields, convention)
        prediction, label, missing = atomization(prediction.view(-1), label.view(-1), *atoms, table, per_atom).unbind()
        keep = keep if keep is None else keep.to(label.device)
        if table is not None:
            # A structure that is not scored needs no E0; the zero carries a NaN label over.
            missing = (missing if keep is None else missing.where(keep, torch.nan)).add(label, alpha=0)
        yield Pair(target, prediction[:, None], label[:, None], keep, None if table is None else missing)


def prediction_pairs(
    out: Mapping[str, Any],
    data: Any,
    targets: Sequence[str],
    atomic_energies: Any = None,
    energy_per_atom: bool = True,
    *,
    convention: Convention | str | None = None,
) -> dict[str, tuple[Tensor, Tensor]]:
    """The scored `(prediction, label)` pairs of one batch, flat and on its device: a step of `collect_predictions`."""
    fields, table = fields_of(data), e0_table(atomic_energies)
    rule = convention_of(convention, fields)
    complete(fields, rule)
    wanted = target_list(targets)
    predicted, pairs = predictions(out, fields, rule, [target for target in TARGETS if target in wanted]), {}
    if table is not None and "energy" in predicted:
        table = table.to(float64_home(predicted["energy"].device))
    for pair in paired(predicted, fields, rule, table, energy_per_atom):
        if pair.missing is not None:
            require_e0(pair.missing)
        pairs[pair.target] = scored(pair.prediction, pair.unscored_as_nan())
    return pairs
