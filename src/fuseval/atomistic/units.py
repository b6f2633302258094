"""The unit of each target and metric, from what the user says of the data."""

from collections.abc import Mapping, Sequence

from .metrics import NamedMetric, is_built_in

Units = str | Mapping[str, str] | None  # the unit of energy, with lengths in Å; or a unit for each target

_PER_ENERGY = {"energy": "", "forces": "/Å", "stress": "/Å³", "virials": ""}
_LINEAR = {"mae", "rmse", "bias", "max", "p95", "norm_mae", "norm_rmse"}


def units_of(given: Units, metrics: Mapping[str, Sequence[NamedMetric]], per_atom: bool) -> dict[str, str]:
    """By target and by metric. Ratios and the user's own metrics have none."""
    if isinstance(given, str):
        given = {target: given + suffix for target, suffix in _PER_ENERGY.items()}
    units = {}
    for target, unit in (given or {}).items():
        if target not in metrics:
            continue
        unit = units[target] = unit + "/atom" * (per_atom and target == "energy")
        for metric in filter(is_built_in, metrics[target]):
            if metric.name.lower() in _LINEAR:
                units[f"{target}_{metric.name}"] = unit
            elif metric.name.lower() == "mse":
                units[f"{target}_{metric.name}"] = f"({unit})²"
    return units
