"""Lines a model's outputs up with a batch's labels."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops import atomization
from ..ops.fallback import float64_home
from ..runtime.loading import delivered
from .batches import OURS, as_tensor, counts_of, fields_of, numbers_of, owner_of, read_batch
from .conventions import TARGETS, Convention, find, target_list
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
    voigt = width == 9 and not TARGETS[target].per_atom and value.numel() == 6 * rows > 0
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


def _masked(
    fields: Mapping[str, Any], convention: Convention, target: str, label: Tensor
) -> tuple[Tensor, Tensor | None]:
    """The label with NaN for the components that a mask or a zero weight rules out, and the rows that none does."""
    if target == "virials" and convention.labels.get(target, target) not in fields:
        target = "stress"
    per_atom, width, _ = TARGETS[target]
    counts = counts_of(fields, convention)
    owner = owner_of(fields, convention)
    atom_keys = convention.atom_weights.get(target, ()) if per_atom else ()
    keep = None
    for key in (*convention.weights_of(target), *atom_keys):
        if (weight := fields.get(key, fields.get(OURS + key))) is None:
            continue
        of_atoms = key in atom_keys
        by_structure = of_atoms and isinstance(weight, list | tuple) and len(weight) != owner.shape[0]
        weight = _beside(counts, key, weight, 1 if by_structure else None)
        rows = weight.shape[:1].numel()
        of_atoms |= per_atom and key.endswith("_mask") and rows == owner.shape[0] and rows != counts.shape[0]
        expected = (owner if of_atoms else counts).shape[0]
        if rows != expected:
            raise ValueError(f"{key} has shape {tuple(weight.shape)}; expected {expected} rows.")
        some = (weight != 0).reshape(rows, weight.shape[1:].numel())
        some = some[owner] if per_atom and not of_atoms else some
        if width > 1 and some.shape[1] == width:
            label = label.where(some, torch.nan)
        else:
            keep = some.any(1) if keep is None else keep & some.any(1)
    return label, keep


def _by_head(fields: Mapping[str, Any], convention: Convention, numbers: Tensor, table: Tensor) -> Tensor:
    """Each atom's place in a flattened table that has a row for each head."""
    if convention.head not in fields:
        raise KeyError(f"atomic_energies is by head, but the batch has no {convention.head!r}.")
    heads = _beside(numbers, convention.head, fields[convention.head]).reshape(-1).long()
    return numbers.clamp(0, table.shape[1] - 1) + table.shape[1] * heads[owner_of(fields, convention)]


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
        label, keep = _masked(fields, convention, TARGETS[target].label, label)
        if target != "energy":
            yield Pair(target, prediction, label, keep)
            continue
        numbers = numbers_of(fields, convention)
        if table is not None and numbers is None:
            raise KeyError(f"atomic_energies needs atomic numbers; the batch has {', '.join(map(repr, fields))}.")
        if table is not None and numbers is not None and table.dim() == 2:
            numbers = _by_head(fields, convention, numbers, table)
        energies = None if table is None else table.view(-1)
        atoms = counts_of(fields, convention), numbers, owner_of(fields, convention)
        prediction, label, missing = atomization(
            prediction.view(-1), label.view(-1), *atoms, energies, per_atom
        ).unbind()
        keep = keep if keep is None else keep.to(label.device)
        if table is not None:
            missing = missing % table.shape[1] if table.dim() == 2 else missing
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
    _, fields, rule = read_batch(data, convention)
    table = e0_table(atomic_energies)
    wanted = target_list(targets)
    predicted, pairs = predictions(out, fields, rule, [target for target in TARGETS if target in wanted]), {}
    if table is not None and "energy" in predicted:
        table = table.to(float64_home(predicted["energy"].device))
    for pair in paired(predicted, fields, rule, table, energy_per_atom):
        if pair.missing is not None:
            require_e0(pair.missing)
        pairs[pair.target] = scored(pair.prediction, pair.unscored_as_nan())
    return pairs
