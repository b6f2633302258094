"""The runtime as an evaluator sees it: its options, and one shell of isolation, loading and ranks around a pass."""

import contextlib
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from .cache import forget
from .explanation import Explanation
from .isolation import isolated_eval
from .loading import Batches, LoaderReader
from .options import Options
from .passes import Pass
from .planner import Earlier, now
from .randomness import RandomStream, derived_seed
from .ranks import Ranks
from .workload import Batch, Outputs, Workload

# Starts a pass over this rank's batches. Returns them, and how many there are if that is known.
type Open[B: Batch] = Callable[[Ranks], tuple[Iterable[B], int | None]]
type Results[B: Batch] = Iterator[tuple[B, Outputs]]
# Turns a pass's batches into results. One that feeds results back calls `Pass.map` again for each step.
Loop = Callable[[Pass[Any], Iterator[Any]], Iterator[Any]]


@dataclass
class Runtime(Options):
    reader: LoaderReader = field(default_factory=LoaderReader, init=False, repr=False)
    explanation: Explanation = field(default=Explanation("Nothing has run yet: call the evaluator first."), init=False)
    _owner: int = field(default=0, init=False, repr=False)  # the identity of the last model
    _earlier: dict[Hashable, Earlier] = field(default_factory=dict, init=False, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_earlier": {}, "_owner": 0}

    def release(self) -> None:
        self._earlier = {}
        forget(self._owner)
        self.reader.release()

    def read[B: Batch](
        self, loader: Iterable[Any], seed: int, limit: int | None, prepare: Callable[[Batches], Iterator[B]]
    ) -> Open[B]:
        """The loader's batches, as `prepare` turns them into the workload's."""

        def start(ranks: Ranks) -> tuple[Iterable[B], int | None]:
            batches, count = self.reader.open(loader, seed, limit, ranks)
            return _closing(prepare(batches), batches), count

        return start

    def run[B: Batch, T](
        self, workload: Workload[B], start: Open[B], seed: int, score: Callable[[Any], T], loop: Loop = Pass.map
    ) -> list[T]:
        """On each rank, call `score` with an iterator over its batches and their results. Returns all its values."""
        ranks = Ranks(self.process_group)
        stream = RandomStream(derived_seed(seed), workload.device)

        def share() -> T:
            with isolated_eval(workload.model, workload.device, stream, workload.grad), contextlib.ExitStack() as stack:
                one, batches = self._begin(stack, workload, start, seed, ranks)
                value = score(loop(one, stack.enter_context(self._bar(batches, one.count))))
                self._end(one)
                return value

        return ranks.gather(share, workload.device)

    def iterate[B: Batch, T](
        self,
        workload: Workload[B],
        start: Open[B],
        seed: int,
        convert: Callable[[Any], Iterator[T]],
        loop: Loop = Pass.map,
    ) -> Iterator[T]:
        """As `run`, for a generator on every rank alike. Between its items, the model is the caller's."""
        stream = RandomStream(derived_seed(seed), workload.device)
        with contextlib.ExitStack() as stack:
            with isolated_eval(workload.model, workload.device, stream, workload.grad):
                one, batches = self._begin(stack, workload, start, seed, Ranks(), pauses=True)
            items = convert(loop(one, batches))
            while True:
                with isolated_eval(workload.model, workload.device, stream, workload.grad):
                    one.resume()
                    item = next(items, None)
                    one.pause()
                if item is None:
                    self._end(one)
                    return
                yield item

    def _begin[B: Batch](
        self,
        stack: contextlib.ExitStack,
        workload: Workload[B],
        start: Open[B],
        seed: int,
        ranks: Ranks,
        pauses: bool = False,
    ) -> tuple[Pass[B], Iterator[B]]:
        self.__post_init__()  # the options may have been set since
        self._owner = id(workload.owner)
        batches, count = start(ranks)
        stack.callback(getattr(batches, "close", list))
        # The loader has random numbers of its own, so that reading ahead changes neither its draws nor the model's.
        loading = RandomStream(derived_seed(derived_seed(seed)), workload.device)
        one = Pass(workload, self, loading, self._earlier, count, pauses)
        stack.callback(one.workers.close)
        return one, iter(batches)

    def _end(self, one: Pass[Any]) -> None:
        with one.timed("model"):
            now(one.workload.device)
        self.explanation = one.explanation()
        self._earlier = {layout: route.earlier for layout, route in one.routes.items() if route.earlier}

    @contextlib.contextmanager
    def _bar[T](self, batches: Iterator[T], count: float) -> Iterator[Iterator[T]]:
        if not (self.progress or (self.progress is None and sys.stderr is not None and sys.stderr.isatty())):
            yield batches
            return
        from tqdm import tqdm

        with tqdm(batches, "validating", count, unit=" batches", delay=0 if self.progress else 3, leave=False) as bar:
            yield iter(bar)


def _closing[T](items: Iterator[T], source: Batches) -> Iterator[T]:
    with contextlib.closing(source):
        yield from items
