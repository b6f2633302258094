"""What an accelerator offers, asked of its module in torch, and the way back from it."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def offers(device: torch.device, *names: str) -> bool:
    """Whether it is an accelerator whose module, such as `torch.cuda`, has all of these."""
    module = None if device.type == "cpu" else getattr(torch, device.type, None)
    return module is not None and all(hasattr(module, name) for name in names)


def current(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Inside, kernels and collectives that name no device go to this one."""
    return torch.get_device_module(device).device(device) if offers(device, "device") else contextlib.nullcontext()


def synchronize(device: torch.device) -> None:
    if offers(device, "synchronize"):
        with current(device):
            torch.get_device_module(device).synchronize()


def spare_memory(device: torch.device) -> int | None:
    """The bytes that are free, or that torch's allocator holds unused. None if the device does not tell."""
    if not offers(device, "mem_get_info", "memory_reserved", "memory_allocated"):
        return None
    module = torch.get_device_module(device)
    return module.mem_get_info(device)[0] + module.memory_reserved(device) - module.memory_allocated(device)


def has_streams(device: torch.device) -> bool:
    """Those that have streams also have pinned memory."""
    return offers(device, "Stream", "stream", "current_stream")


@functools.cache
def side_stream(device: torch.device, purpose: str) -> Any:
    """One for each purpose, since memory and cuBLAS's workspaces are kept by stream."""
    return torch.get_device_module(device).Stream(device)


def fetched(values: Sequence[Tensor]) -> list[Tensor]:
    """The tensors on the host, which waits for their device once. Each that was copied has memory of its own."""
    values = [value.detach() for value in values]
    remote = [value for value in values if not value.is_cpu]
    if len(remote) < 2 or len({value.device for value in remote}) > 1:
        return [value.cpu() for value in values]
    flat = [value.resolve_conj().resolve_neg().reshape(-1) for value in remote]
    dense = [value if value.stride(0) == 1 else value.clone(memory_format=torch.contiguous_format) for value in flat]
    pieces = iter(torch.cat([value.view(torch.uint8) for value in dense]).cpu().split([v.nbytes for v in remote]))
    return [value if value.is_cpu else next(pieces).clone().view(value.dtype).view(value.shape) for value in values]
