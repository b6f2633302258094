"""A list that lives in a temporary file."""

import pickle
import tempfile
from collections.abc import Iterator


class Spool[T]:
    """Append to it, then iterate over it any number of times. Close it when done."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._count = 0

    def append(self, item: T) -> None:
        pickle.dump(item, self._file, pickle.HIGHEST_PROTOCOL)
        self._count += 1

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[T]:
        position = 0
        for _ in range(self._count):
            self._file.seek(position)  # another iterator may have moved it
            item = pickle.load(self._file)
            position = self._file.tell()
            yield item

    def close(self) -> None:
        self._file.close()
