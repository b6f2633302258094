"""The way from a model's normalized values back to physical units."""

import functools
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..ops import denormalize
from ..ops.fallback import float64_home
from ..runtime.loading import delivered
from . import well
from .channels import Channels
from .functions import declared, mapped
from .stock import is_stock
from .truth import Truth


@dataclass(frozen=True)
class Units:
    """An affine map with a scale and a shift per part of the channels, which the kernels apply; or any function."""

    scale: tuple[float, ...] = ()
    shift: tuple[float, ...] = ()
    function: Callable[..., Tensor] | None = None
    per_channel: bool = False  # the map has a value for each channel, or one for all
    channels_first: bool = False  # the function takes that order, whatever the layout

    @functools.cached_property
    def takes_condition(self) -> bool:
        return "condition" in declared(self.function)

    def maps(self, planes: int, device: torch.device) -> tuple[Tensor | None, Tensor | None]:
        """The scale and the shift of each of `planes` equal parts of the channels."""
        return _maps(self.scale, self.shift, planes, device) if self.scale else (None, None)

    def check(self, channels: int) -> None:
        if self.per_channel and len(self.scale) not in (1, channels):
            raise ValueError(
                f"the normalizer has {len(self.scale)} means for a target of {channels} channels. "
                "If those are on another axis, pass layout=."
            )

    def physical(self, members: Tensor, truth: Truth) -> Tensor:
        """Denormalize `(E, B, C, *grid)` fields."""
        if self.function is None:
            return self._affine(members.flatten(0, 1)).view(members.shape) if self.scale else members
        if self.takes_condition:
            return torch.stack([self._called(member, truth) for member in members])
        return self._called(members.flatten(0, 1), truth).unflatten(0, members.shape[:2])

    def _called(self, x: Tensor, truth: Truth) -> Tensor:
        """The function gets copies, because it may work in place."""
        assert self.function is not None
        given = x if self.channels_first else truth.layout.as_given(x)
        keywords = {"condition": mapped(Tensor.clone, truth.condition)} if self.takes_condition else {}
        out = self.function(given.clone(memory_format=torch.contiguous_format), **keywords)
        if out.shape != given.shape:
            raise ValueError(f"denormalization turned shape {tuple(given.shape)} into {tuple(out.shape)}.")
        return out if self.channels_first else truth.layout.channels_first(out)

    def _affine(self, x: Tensor) -> Tensor:
        scale, shift = self.maps(len(self.scale), x.device)
        assert scale is not None and shift is not None
        if x.is_complex():
            return torch.complex(self._affine(x.real), replace(self, shift=(0.0,) * len(scale))._affine(x.imag))
        return denormalize(x.reshape(len(x), len(scale), -1), scale, shift).view(x.shape)


@functools.lru_cache(16)
@torch.inference_mode(False)
def _maps(
    scale: tuple[float, ...], shift: tuple[float, ...], planes: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    both = torch.tensor([scale, shift], dtype=torch.float64, device="cpu").repeat_interleave(planes // len(scale), 1)
    both = delivered(both, float64_home(device))
    return both[0], both[1]


def units_of(normalizer: Any, channels: Channels, function: Callable[..., Tensor] | None) -> Units:
    """Read any of the forms that `normalizer=` and `denormalize=` take."""
    if normalizer is None:
        return Units(function=function)
    if function is not None:
        raise ValueError("pass either normalizer= or denormalize=, not both.")
    if well.is_well_normalization(normalizer):
        return _per_channel(*well.affine_map(normalizer))
    if hasattr(normalizer, "denormalize_channels"):
        if not channels.parts:
            raise ValueError(
                "target_fields is required with this normalizer: name the target's fields in channel order."
            )
        if not is_stock(normalizer, "FieldNormalizer", "denormalize", "denormalize_channels"):
            return Units(
                function=functools.partial(_by_field, normalizer.denormalize_channels, channels), channels_first=True
            )
        if unknown := [name for name in dict.fromkeys(channels.parts) if name not in normalizer.stats]:
            known = ", ".join(map(repr, normalizer.stats))
            warnings.warn(
                f"the normalizer knows {known}, so it leaves {', '.join(map(repr, unknown))} as it is.", stacklevel=4
            )
        stats = [normalizer.stats.get(name, {"std": 1.0, "mean": 0.0}) for name in channels.parts]
        return Units(tuple(s["std"] for s in stats), tuple(s["mean"] for s in stats))
    for name in ("inverse_transform", "denormalize", "unnormalize", "decode"):  # it may do more than mean and std say
        if callable(inverse := getattr(normalizer, name, None)):
            return Units(function=inverse)
    if isinstance(normalizer, Mapping) and {"mean", "std"} <= normalizer.keys():
        return _per_channel(normalizer["mean"], normalizer["std"])
    if isinstance(normalizer, tuple | list) and len(normalizer) == 2:
        return _per_channel(*normalizer)
    if not callable(getattr(normalizer, "mean", callable)) and hasattr(normalizer, "std"):
        return _per_channel(normalizer.mean, normalizer.std)
    raise TypeError(
        f"normalizer is a {type(normalizer).__name__}; expected flowpde's FieldNormalizer, per-channel mean and std, "
        "or an object with inverse_transform. Pass a function that maps back to physical units as denormalize=."
    )


def _by_field(denormalize_channels: Callable[[list[str], Tensor], Tensor], channels: Channels, x: Tensor) -> Tensor:
    """`denormalize_channels` splits its channels evenly, so fields of unequal widths are handed to it one by one."""
    if len(set(channels.counts.values())) < 2:
        return denormalize_channels(channels.parts, x)
    fields = zip(channels.counts, x.split(list(channels.counts.values()), 1), strict=True)
    return torch.cat([denormalize_channels([name], field) for name, field in fields], 1)


def _per_channel(mean: Any, std: Any) -> Units:
    values = [torch.as_tensor(v.cpu() if isinstance(v, Tensor) else v, dtype=torch.float64) for v in (std, mean)]
    sizes = {v.numel() for v in values} - {1}
    if len(sizes) > 1 or any(v.squeeze().dim() > 1 or v.shape[2:].numel() > 1 for v in values):
        raise ValueError(
            f"mean and std have shapes {tuple(values[1].shape)} and {tuple(values[0].shape)}; expected a value per "
            "channel. Pass any other map as denormalize=."
        )
    scale, shift = (tuple(v.flatten().expand(max(sizes, default=1)).tolist()) for v in values)
    return Units(scale, shift, per_channel=True)
