"""Checks that a batch's history, constants and forcing fit its target."""

from dataclasses import replace

from torch import Tensor

from ..fields.samples import Samples


def fitted(samples: Samples, n_leads: int | None) -> Samples:
    """The batch up to its last lead, with a time axis on its history."""
    target = samples.target
    history = samples.condition
    leads = target.shape[1] if n_leads is None else n_leads
    if not 0 < leads <= target.shape[1]:
        raise ValueError(
            f"the target of shape {tuple(target.shape)} has {target.shape[1]} leads, too few for n_leads={n_leads}."
        )
    state = target[:, 0].shape
    if isinstance(history, Tensor) and history.shape == state:
        history = history[:, None]
    if not isinstance(history, Tensor) or history.shape[:1] + history.shape[2:] != state or not history.numel():
        got = f"has shape {tuple(history.shape)}" if isinstance(history, Tensor) else f"is a {type(history).__name__}"
        raise ValueError(
            f"the condition {got} and the target has shape {tuple(target.shape)}; expected a history that differs from "
            "the target only in its time axis, the second. Pass other inputs by constant_key= or forcing_key=, and "
            "another order of axes as layout=."
        )
    forcing = samples.forcing
    if forcing is not None:
        forcing = _checked(forcing, samples, "forcing_key", leads)[:, :leads]
    constants = samples.constants
    if constants is not None:
        constants = _checked(constants, samples, "constant_key", None)
    place = samples.place._replace(leads=leads)
    return replace(
        samples, place=place, condition=history, target=target[:, :leads], constants=constants, forcing=forcing
    )


def _checked(values: Tensor, samples: Samples, option: str, leads: int | None) -> Tensor:
    """Fields or numbers for each sample, and for each of `leads` if there are any, with an axis of channels."""
    axis = 1 if leads is None else 2
    grid = samples.layout.channels_first(samples.target, 2).shape[3:]
    fields = values[..., None] if values.dim() == axis else values
    first = samples.layout.channels_first(fields, axis)
    fits = first.dim() > axis and len(first) == len(samples.target) and first.shape[axis + 1 :] in (grid, ())
    if not fits or first.shape[1] < (leads or 1):
        before = "B" if leads is None else f"B, at least {leads} leads"
        raise ValueError(
            f"{option}= names a tensor of shape {tuple(values.shape)}, and the target has shape "
            f"{tuple(samples.target.shape)}; expected ({before}, channels), alone or with the target's grid and layout."
        )
    return fields
