"""The order of a target's axes. Scoring sees `(B, C, *grid)` views of one time each, whatever that order is."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

_MOST_CHANNELS = 16  # on an axis that is taken for channels by its length


class Layout(NamedTuple):
    time: bool = False
    channels_last: bool = False
    doubtful: bool = False  # none was given, and the last axis looks like channels
    mesh: bool = False  # the points lie on no grid

    def channels_first(self, fields: Tensor, axis: int = 1) -> Tensor:
        """A view with the channels on `axis`."""
        return fields.movedim(-1, axis) if self.channels_last and fields.dim() > axis else fields

    def as_given(self, fields: Tensor, axis: int = 1) -> Tensor:
        """The inverse of `channels_first`."""
        return fields.movedim(axis, -1) if self.channels_last and fields.dim() > axis else fields

    def channel_axis(self, target: Tensor) -> int:
        return target.dim() - 1 if self.channels_last else 1 + self.time

    def aligned(self, values: Tensor, target: Tensor) -> Tensor | None:
        """`values` with an axis for each of the target's, or None if they don't fit. Any axis may have size 1.

        Their number of axes says which they lack: the channels, then the time, then the samples.
        """
        optional = [self.channel_axis(target), *[1] * self.time, 0] if target.dim() > 1 else []
        missing = target.dim() - values.dim()
        if not 0 <= missing <= len(optional):
            return None
        for axis in sorted(optional[:missing]):
            values = values.unsqueeze(axis)
        return values if all(m in (1, n) for m, n in zip(values.shape, target.shape, strict=True)) else None


LAYOUTS = {
    "bc*": Layout(),
    "b*c": Layout(channels_last=True),
    "btc*": Layout(time=True),
    "bt*c": Layout(time=True, channels_last=True),
}


def check_layout(name: str | None) -> None:
    if name is not None and name not in list(LAYOUTS):
        raise ValueError(f"layout is {name!r}; expected one of {', '.join(map(repr, LAYOUTS))}, where * is the grid.")


def layout_of(name: str | None, shape: Sequence[int], time: bool = False) -> Layout:
    """The layout of a target of this shape. With no name its channels come first, after the `time` if it has one."""
    check_layout(name)
    if name is None:
        doubtful = len(shape) >= 4 and shape[-1] <= _MOST_CHANNELS and 4 * shape[-1] <= min(shape[-3:-1])
        layout = Layout(time, doubtful=doubtful)
    else:
        layout = LAYOUTS[name]
    if layout.time and len(shape) < 3:
        raise ValueError(
            f"the target has shape {tuple(shape)}; expected at least (B, T, C) for layout={name or 'btc*'!r}."
        )
    return layout


def ask_for_layout(shape: Sequence[int]) -> ValueError:
    return ValueError(
        f"the target has shape {tuple(shape)}, whose last axis looks like channels, and the result depends on that. "
        "Pass layout='b*c' for (B, *grid, C), 'bt*c' for (B, T, *grid, C), 'bc*' for (B, C, *grid), or 'btc*' for "
        "(B, T, C, *grid)."
    )
