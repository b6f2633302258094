"""A single-threaded worker per core, each with its own rows."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from ..ops.nn.row_program import release_saved_registers


def _set_threads(count: int, inherited: int) -> None:
    """Give this thread `count` threads of torch's. Threads that start later get `inherited`."""
    torch.get_num_threads()  # torch sets a thread up at first use, which would undo the next line
    torch.set_num_threads(count)
    if count != inherited:
        other = threading.Thread(target=torch.set_num_threads, args=(inherited,))
        other.start()
        other.join()


class Workers:
    """A pool with a thread for each of torch's, started when it is first needed."""

    def __init__(self) -> None:
        self.count = torch.get_num_threads()
        self.halt = threading.Event()  # set when a long run should give up
        self._pool: ThreadPoolExecutor | None = None
        self._feeding = False

    def pool(self) -> ThreadPoolExecutor:
        if self._pool is None:
            # glibc returns freed memory to the system until it has seen a large block freed. Without this, a worker
            # spends a third of its time faulting the same pages in again.
            torch.UntypedStorage(30 << 20, device="cpu")
            self._pool = ThreadPoolExecutor(self.count, "fuseval-worker")
            started = threading.Barrier(self.count + 1)
            self._feeding = True
            try:
                for _ in range(self.count):
                    self._pool.submit(_start, started)
                started.wait()
            except BaseException:
                started.abort()
                raise
            _set_threads(1, self.count)
        self.feed()
        return self._pool

    def feed(self) -> None:
        """Make this thread single-threaded: idle OpenMP threads spin for milliseconds, and would take the cores."""
        if not self._feeding:
            self._feeding = True
            _set_threads(1, self.count)

    def stop_feeding(self) -> None:
        if self._feeding:
            _set_threads(self.count, self.count)
            self._feeding = False

    def close(self) -> None:
        """Join the threads, and put torch's thread count back."""
        with contextlib.ExitStack() as stack:
            stack.callback(release_saved_registers)
            stack.callback(self.stop_feeding)
            if self._pool is not None:
                self.halt.set()
                self._pool.shutdown(cancel_futures=True)


def _start(started: threading.Barrier) -> None:
    _set_threads(1, 1)
    started.wait()
