"""Collects a pass's results on the device, and moves them to the host in large, bounded pieces."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from ..ops.devices import fetched

_DEVICE_BYTES = 64 << 20

Columns = dict[str, Tensor]


class ColumnBuffer:
    """Named columns that grow along their first axis."""

    def __init__(self) -> None:
        self._host: dict[str, list[Tensor]] = defaultdict(list)
        self._device: dict[str, list[Tensor]] = defaultdict(list)
        self._waiting = 0

    def add(self, name: str, rows: Tensor) -> None:
        if rows.is_cpu:
            self._host[name].append(rows)
            return
        self._device[name].append(rows)
        self._waiting += rows.nbytes
        if self._waiting > _DEVICE_BYTES:
            self._flush()

    def _flush(self) -> None:
        columns = fetched([parts[0] if len(parts) == 1 else torch.cat(parts) for parts in self._device.values()])
        for name, column in zip(self._device, columns, strict=True):
            self._host[name].append(column)
        self._device.clear()
        self._waiting = 0

    def close(self) -> Columns:
        self._flush()
        parts = ((name, self._host.pop(name)) for name in list(self._host))
        return {name: column[0] if len(column) == 1 else torch.cat(column) for name, column in parts}


def joined(shares: Iterable[Mapping[str, Tensor]]) -> Columns:
    """The columns of several ranks, end to end."""
    buffer = ColumnBuffer()
    for share in shares:
        for name, column in share.items():
            buffer.add(name, column)
    return buffer.close()
