"""Turns an evaluator, as it is now, into a job for its worker."""

import copy
import dataclasses
import math
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from ...report import Report
from ..ranks import Ranks
from . import settings
from .dispatcher import Dispatcher, Job
from .packing import Data, Packer
from .submission import Submission, SubmitOptions
from .worker import Task


class Submitter:
    """An evaluator's link to its worker, which it starts when one is needed. A pickle of it has none."""

    def __init__(self) -> None:
        self.dispatcher: Dispatcher | None = None
        self._data: dict[int, Data] = {}
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Submitter, ()

    def submit(
        self,
        evaluator: Any,
        options: SubmitOptions,
        weights_of: nn.Module,
        stand_ins: Mapping[int, Any] | None = None,
        attach: Callable[[Report], Any] | None = None,
    ) -> Submission:
        """`stand_ins` are those of `Packer`. The worker calls `attach` on the report, for the future's `attachment`."""
        ranks = Ranks(evaluator.process_group)
        if ranks.rank:
            nothing = Submission({})
            nothing.set_result(None)  # type: ignore[arg-type]
            return nothing
        with self._lock, torch.inference_mode(False):
            while True:
                self._make_room(options)
                packer = Packer(ranks, stand_ins or {}, self._data)
                transfer = evaluator.runtime.reader.transfer
                task = packer.pack(
                    Task(_alone(evaluator, packer), transfer, attach, settings.captured(settings.SETTINGS))
                )
                future = Submission(packer.weights(weights_of))
                job = Job(future, task, list(packer.data.values()), settings.captured(settings.SEARCH_PATHS))
                self._data = packer.data
                if self._dispatcher(options).put(job, options.max_pending if options.drops else math.inf):
                    return future

    def _make_room(self, options: SubmitOptions) -> None:
        """Wait if need be, and let go of a worker that has died or that runs in the wrong place."""
        dispatcher = self.dispatcher
        if dispatcher is None:
            return
        if dispatcher.is_open() and not options.drops:
            dispatcher.wait_for_room(options.max_pending)
        if not dispatcher.is_open() or dispatcher.resources != options.resources:
            self.close(wait=True)

    def _dispatcher(self, options: SubmitOptions) -> Dispatcher:
        if self.dispatcher is None:
            self.dispatcher = Dispatcher(options.resources)
            self._finalizer = weakref.finalize(self, self.dispatcher.finish)
        return self.dispatcher

    def forget_data(self) -> None:
        """Have the next submission send the loader again."""
        self._data = {}

    def close(self, wait: bool) -> None:
        """End the worker: after the pending submissions, or at once."""
        dispatcher = self.dispatcher
        self.dispatcher = None
        self.forget_data()
        if dispatcher is not None:
            self._finalizer.detach()
            dispatcher.close(wait)


def _alone(evaluator: Any, packer: Packer) -> Any:
    """A shallow copy that has no group, bar, report or worker, and whose loaders are sent only once."""
    twin = copy.copy(evaluator)
    attributes = vars(twin)
    loaders = [attributes[name] for name in evaluator.loader_names()]
    for name, value in attributes.items():
        if any(value is loader for loader in loaders):
            attributes[name] = packer.once(value)
    attributes["runtime"] = dataclasses.replace(evaluator.runtime, process_group=None, progress=False)
    attributes["_report"] = None
    attributes["_submitter"] = None
    packer.stand_ins[id(evaluator)] = twin  # the model may hold its evaluator
    return twin
