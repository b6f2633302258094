"""The units in which errors are printed. Reports keep the data's own."""

from collections.abc import Mapping

GPA = 160.2176634  # in one eV/Å³
_SHOWN = {"eV": ("meV", 1e3), "eV/atom": ("meV/atom", 1e3), "eV/Å": ("meV/Å", 1e3), "eV/Å³": ("GPa", GPA)}


def shown_unit(unit: str) -> tuple[str, float]:
    """The usual unit for an error in `unit`, and the factor that leads to it."""
    return _SHOWN.get(unit, (unit, 1.0))


def heading(name: str, units: Mapping[str, str]) -> str:
    return f"{name} ({shown_unit(units[name])[0]})" if name in units else name


def shown(value: float | None, name: str, units: Mapping[str, str]) -> float | None:
    """A value of the metric `name`, in the unit of its `heading`."""
    return value * shown_unit(units[name])[1] if value is not None and name in units else value
