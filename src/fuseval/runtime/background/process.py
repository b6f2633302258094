"""The trainer's handle on a worker process.

The process is a fresh interpreter that never imports the main script, and it shares no memory: tensors go through a
socket. So there is nothing to clean up but the process itself.
"""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
from concurrent.futures.process import BrokenProcessPool

from .submission import Resources
from .worker import Failure, Request, Success

_START = (
    "import sys; descriptor, trainer, *sys.path[:] = sys.argv[1:]; "
    f"from {__package__}.worker import serve; serve(int(descriptor), int(trainer))"
)


class WorkerTraceback(Exception):
    """The cause of an exception that comes from the worker. Its text is the traceback there."""


class WorkerProcess:
    def __init__(self, resources: Resources) -> None:
        environment = os.environ | {"OMP_NUM_THREADS": str(resources.threads)}
        if resources.device is not None and resources.device.type == "cpu":
            environment["CUDA_VISIBLE_DEVICES"] = ""  # or a loader that pins memory would take some of the GPU's
        self._connection, theirs = socket.socketpair()
        self._connection.settimeout(None)  # whatever the program's default
        with theirs:
            theirs.settimeout(None)
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), str(os.getpid()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                env=environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is the trainer's to handle
            )
        self.pid = self._process.pid
        self._replies = self._connection.makefile("rb")
        self._killed = False
        if resources.pinned:
            os.sched_setaffinity(self.pid, resources.pinned)
        self._send(resources)

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def score(self, request: Request) -> Success | BaseException:
        """The worker's result, or its exception. Raises `BrokenProcessPool` if it has died."""
        try:
            self._send(request)
            del request
            pickled = pickle.load(self._replies)
        except (EOFError, OSError, pickle.UnpicklingError):
            self.kill()
            raise BrokenProcessPool(
                f"the validation worker ended with exit code {self._process.wait()}; -9 often means that memory ran "
                "out. The next submit() starts a new one."
            ) from None
        reply = pickle.loads(pickled)
        return _exception(reply) if isinstance(reply, Failure) else reply

    def _send(self, message: object) -> None:
        with self._connection.makefile("wb") as file:
            pickle.dump(message, file, pickle.HIGHEST_PROTOCOL)

    def kill(self) -> None:
        """Kill it and its loader's workers. Any thread may call this."""
        if not self._killed:
            self._killed = True
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self._process.wait()
        self._replies.close()
        self._connection.close()


def _exception(failure: Failure) -> BaseException:
    try:
        error = pickle.loads(failure.pickled)
    except Exception:  # many exceptions can't be rebuilt from their `args`
        error = RuntimeError(failure.summary)
    error.__cause__ = WorkerTraceback(f"\n{failure.traceback}")
    return error
