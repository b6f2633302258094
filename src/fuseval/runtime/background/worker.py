"""The worker process. It scores one request after another, until it is killed or its trainer is gone."""

import copy
import functools
import io
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle
import torch

from ...report import Report
from ..explanation import Explanation
from . import settings
from .replica import RawParcel, Unpacker
from .submission import Resources

_WATCH_SECONDS = 0.2


class Task(NamedTuple):
    """What a submission freezes."""

    evaluator: Any
    transfer: Callable[[Any], Any] | None  # the loader's reader leaves it out of pickles
    attach: Callable[[Report], Any] | None
    settings: settings.Values


class Request(NamedTuple):
    task: RawParcel
    data: dict[int, RawParcel | None]  # all that the task names, with None for what was sent before
    search_paths: settings.Values


class Success(NamedTuple):
    report: Report
    explanation: Explanation
    attachment: Any


class Failure(NamedTuple):
    pickled: bytes  # the exception; empty if it can't be pickled
    summary: str
    traceback: str


class Scorer:
    """Holds the loaders and the last replica, and so its plan."""

    def __init__(self, device: torch.device | None) -> None:
        self.unpacker = Unpacker(device)
        self.unopened: dict[int, RawParcel] = {}
        self.last: Any = None

    def score(self, request: Request) -> Success:
        self._receive(request)
        task: Task = self.unpacker.unpack(request.task)
        settings.apply(task.settings)
        evaluator = task.evaluator
        if self.last is not None:
            _inherit(evaluator, self.last)
        self.last = evaluator
        if self.unpacker.device is not None and vars(evaluator).get("device") is not None:
            evaluator.device = self.unpacker.device
        evaluator.runtime.reader.transfer = task.transfer
        evaluator()
        report = evaluator.report()
        return Success(report, evaluator.explain(), task.attach and task.attach(report))

    def _receive(self, request: Request) -> None:
        """A parcel that can't be opened is kept, so that each submission fails with the real cause."""
        unpacker = self.unpacker
        unpacker.data = {number: value for number, value in unpacker.data.items() if number in request.data}
        self.unopened = {
            number: parcel or self.unopened[number]
            for number, parcel in request.data.items()
            if number not in unpacker.data
        }
        settings.apply(request.search_paths)
        for number in list(self.unopened):
            unpacker.data[number] = unpacker.unpack(self.unopened[number])
            del self.unopened[number]


def _inherit(evaluator: Any, last: Any) -> None:
    """Hand on what is kept between calls: the loader's workers, and the caches that pickling sets to None."""
    pickled = vars(copy.copy(last))
    for name, value in vars(last).items():
        if pickled.get(name) is None and vars(evaluator).get(name) is None:
            vars(evaluator)[name] = value
    evaluator.runtime.reader = last.runtime.reader


class _ReplyPickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A class that came by value goes back without its attributes, which would overwrite the trainer's own."""
        reduced = super().reducer_override(value)
        return reduced[:2] if isinstance(value, type) and isinstance(reduced, tuple) else reduced


def _dumps(value: Any) -> bytes:
    file = io.BytesIO()
    _ReplyPickler(file).dump(value)
    return file.getvalue()


def _reply(scorer: Scorer, request: Request) -> bytes:
    try:
        return _dumps(scorer.score(request))
    except Exception as error:
        try:
            pickled = _dumps(error)
        except Exception:
            pickled = b""
        return _dumps(Failure(pickled, f"{type(error).__name__}: {error}", traceback.format_exc()))


def _die() -> None:
    """The process leads a group of its own, which includes its loader's workers."""
    os.killpg(0, signal.SIGKILL)


def _watch(trainer: int) -> None:
    while os.getppid() == trainer:
        time.sleep(_WATCH_SECONDS)
    _die()


def _let_go(connection: socket.socket) -> None:
    """A loader's worker that held the socket open would hide its parent's death."""
    if connection.fileno() >= 0:
        os.close(connection.detach())


def serve(descriptor: int, trainer: int) -> None:
    threading.Thread(target=_watch, args=(trainer,), daemon=True).start()
    if sys.platform == "linux":  # only a forked loader worker has the classes that came by value
        multiprocessing.set_start_method("fork")
    connection = socket.socket(fileno=descriptor)
    connection.set_inheritable(False)
    os.register_at_fork(after_in_child=functools.partial(_let_go, connection))
    requests = connection.makefile("rb")
    try:
        resources: Resources = pickle.load(requests)
        torch.set_num_threads(resources.threads)
        scorer = Scorer(resources.device)
        while True:
            connection.sendall(pickle.dumps(_reply(scorer, pickle.load(requests))))
    except (EOFError, ConnectionError, pickle.UnpicklingError):
        _die()
