"""Collects a pass's results on the device, and moves them to the host in large, bounded pieces."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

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
        if not self._device:
            return
        # One transfer: the columns travel as bytes, widest type first so that each stays aligned.
        columns = sorted(((n, torch.cat(p)) for n, p in self._device.items()), key=lambda c: -c[1].element_size())
        raw = torch.cat([column.reshape(-1).view(torch.uint8) for _, column in columns]).cpu()
        for (name, column), piece in zip(columns, raw.split([c.nbytes for _, c in columns]), strict=True):
            self._host[name].append(piece.view(column.dtype).view(column.shape))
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
