"""The queue of submissions, and the thread that hands them to a worker one at a time."""

import atexit
import os
import sys
import threading
from collections import deque
from concurrent.futures import CancelledError
from concurrent.futures.process import BrokenProcessPool
from typing import NamedTuple

from . import settings
from .packing import Data, Parcel
from .process import WorkerProcess
from .submission import Resources, Submission
from .worker import Request, Success


class Job(NamedTuple):
    future: Submission
    task: Parcel
    data: list[Data]
    search_paths: settings.Values

    def request(self) -> Request:
        data = {one.number: one.parcel.raw() if one.parcel else None for one in self.data}
        for one in self.data:
            one.parcel = None
        return Request(self.task.raw(), data, self.search_paths)


class Dispatcher:
    """Lives as long as its worker. Futures are settled outside the lock, because that runs users' callbacks."""

    def __init__(self, resources: Resources) -> None:
        self.resources = resources
        self.process = WorkerProcess(resources)
        self._trainer = os.getpid()
        self._changed = threading.Condition()
        self._waiting: deque[Job] = deque()
        self._running = 0
        self._closing = False
        self._aborted = False
        self._thread = threading.Thread(target=self._run, name="fuseval-submissions", daemon=True)
        self._thread.start()
        atexit.register(self._at_exit)

    def is_open(self) -> bool:
        return self._is_ours() and not self._closing and self.process.is_alive()

    def _is_ours(self) -> bool:
        """False in a forked process, such as a loader's worker."""
        return os.getpid() == self._trainer

    def wait_for_room(self, most: int) -> None:
        if threading.current_thread() is not self._thread:  # a future's callback would wait for itself
            with self._changed:
                self._changed.wait_for(lambda: self._pending() < most)

    def _pending(self) -> int:
        return self._running + sum(not job.future.cancelled() for job in self._waiting)

    def put(self, job: Job, most: float) -> bool:
        """Queue a job, and cancel the oldest that wait beyond `most`. Returns False if the worker is gone."""
        with self._changed:
            if self._closing:
                return False
            dropped = [old for old in self._waiting if old.future.cancelled()]
            self._waiting = deque(old for old in self._waiting if not any(old is other for other in dropped))
            while self._waiting and self._pending() >= most:
                dropped.append(self._waiting.popleft())
            self._waiting.append(job)
            self._changed.notify_all()
        for old in dropped:
            _cancel(old.future)
        return True

    def finish(self) -> None:
        """Have the worker end after the last job, without waiting for that."""
        if self._is_ours():
            with self._changed:
                self._closing = True
                self._changed.notify_all()

    def close(self, wait: bool) -> None:
        """End the worker: after the last job, or at once. Interrupting the wait ends it at once too."""
        self.finish()
        if not self._is_ours() or threading.current_thread() is self._thread:
            return
        try:
            if wait:
                with self._changed:
                    self._changed.wait_for(lambda: not self._pending())
        finally:
            self._aborted = True
            self.process.kill()
            self._thread.join()

    def _at_exit(self) -> None:
        self.close(wait=not hasattr(sys, "last_value"))  # set by an exception that ends the program

    def _run(self) -> None:
        try:
            while self._score_next():
                pass
        finally:
            self.process.close()
            atexit.unregister(self._at_exit)

    def _score_next(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closing)
            if not self._waiting:
                return False
            job = self._waiting.popleft()
            self._running = int(job.future.set_running_or_notify_cancel())
            if not self._running:
                self._changed.notify_all()
                return True
        outcome: Success | BaseException
        try:
            outcome = self.process.score(job.request())
        except Exception as error:  # the worker may lack a loader that counts as sent, so it can't go on
            self._fail(job, error)
            return False
        with self._changed:
            self._running = 0
            self._changed.notify_all()
        if isinstance(outcome, Success):
            job.future.explanation = outcome.explanation
            job.future.attachment = outcome.attachment
            job.future.set_result(outcome.report)
        else:
            job.future.set_exception(outcome)
        return True

    def _fail(self, job: Job, error: Exception) -> None:
        with self._changed:
            self._closing = True
            self._running = 0
            others = [other.future for other in self._waiting]
            self._waiting.clear()
            self._changed.notify_all()
        if self._aborted and isinstance(error, BrokenProcessPool):
            error = CancelledError("the validation worker was stopped before this result was ready.")
        job.future.set_exception(error)
        for future in others:
            if self._aborted:
                _cancel(future)
            elif future.set_running_or_notify_cancel():
                future.set_exception(error)


def _cancel(future: Submission) -> None:
    future.weights = {}
    future.cancel()
    future.set_running_or_notify_cancel()  # only this wakes `concurrent.futures.wait`
