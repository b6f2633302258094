"""How a target's channels divide among its named fields."""

import math
from collections.abc import Mapping, Sequence
from numbers import Integral

import numpy as np

MOST_PLANES = 16  # further channels are scored together unless a metric or the normalizer tells them apart

TargetFields = str | Sequence[str] | Mapping[str, int] | None


def checked_fields(given: TargetFields) -> list[str] | dict[str, int] | None:
    """`target_fields=` as a list of names or a dict of channel counts; None if it names no field."""
    expected = "expected names in channel order, or a dict of channel counts such as {'p': 1, 'velocity': 3}."
    if given is None:
        return None
    if isinstance(given, set | frozenset) and len(given) > 1:
        raise TypeError(f"target_fields is the set {given!r}, which has no order; {expected}")
    names = [given] if isinstance(given, str) else list(given)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"target_fields is {given!r}; {expected}")
    if not isinstance(given, Mapping):
        return names or None
    for name, count in given.items():
        if isinstance(count, bool) or not isinstance(count, Integral) or int(count) < 1:
            raise ValueError(f"target_fields gives {name!r} {count!r} channels; expected a whole number of at least 1.")
    return {name: int(count) for name, count in given.items()} or None


class Channels:
    """The channels as equal parts, each of which belongs to one field.

    Attributes:
        parts: each part's field. `{"p": 2, "velocity": 4}` has the parts p, velocity and velocity.
        counts: each field's channels, or nothing if the fields were only named.
    """

    def __init__(self, target_fields: TargetFields) -> None:
        fields = checked_fields(target_fields)
        self.counts = fields if isinstance(fields, dict) else {}
        self.parts = list(fields or ())
        if self.counts:
            width = math.gcd(*self.counts.values())
            self.parts = [name for name, count in self.counts.items() for _ in range(count // width)]

    def planes_by_field(self, planes: int) -> dict[str, np.ndarray]:
        """Each field's planes; nothing if there is one field. Without names, each of a few planes is a field."""
        parts = self.parts
        if not parts and planes <= MOST_PLANES:
            parts = [f"channel {plane}" for plane in range(planes)]
        if len(set(parts)) < 2:
            return {}
        owners = np.repeat(parts, planes // len(parts))
        return {name: np.flatnonzero(owners == name) for name in dict.fromkeys(parts)}

    def check(self, channels: int) -> None:
        """Raise unless the fields fit a target of that many channels."""
        if self.counts and sum(self.counts.values()) != channels:
            raise ValueError(
                f"target_fields is {self.counts}, which makes {sum(self.counts.values())} channels, but the target "
                f"has {channels}. Give every field with its number of channels, or pass layout=."
            )
        if self.parts and channels % len(self.parts):
            raise ValueError(
                f"Cannot split {channels} channels evenly across the {len(self.parts)} fields {self.parts}. "
                "Pass target_fields= as a dict of channel counts."
            )
