"""The levers, and the search that chooses among them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from .job import Blocked

CLEARLY_FASTER = 1.05
_IN_FUSION = "fusion includes it"


@dataclass(frozen=True)
class Plan:
    """How the model is run. The default is the plain call."""

    autograd: str = "on"  # "frozen": not for parameters; "off"
    traced: bool = False
    kernels: bool = False
    fused: bool = False
    lanes: int = 1
    rows: int | None = None  # the cost of the rows in one call; None keeps the loader's batches
    compiled: bool = False
    graphs: bool = False
    bf16: bool = False


@dataclass(frozen=True)
class Situation:
    """What the levers know of a pass."""

    device: str
    threads: int
    kernels: bool  # whether the C++ kernels may be used
    fuses: bool
    grad: bool
    regroups_branching: bool
    unit: str
    batch: int  # the cost of the loader's first batch
    row: int  # of its average row
    start: int  # of as many of its rows as make a quick trial
    most: int  # the most that one call may take
    room: int  # the most that all lanes together may take, for memory's sake
    uniform: bool  # whether the batches at hand have one layout
    total: int  # the cost of all rows at hand
    mixes: str | None  # why rows can't be regrouped
    scratch: bool  # whether the model keeps intermediate results in attributes
    compile: bool
    no_graphs: str | None  # why CUDA graphs are not tried


class Verdict(NamedTuple):
    lever: str
    kept: bool
    gain: float | None
    reason: str


# A lever proposes changes to a plan, with a description. It is sent nothing but sees, through `best()`,
# which of its proposals were kept. It raises `Blocked` where it does not apply.
Proposals = Iterator[tuple[Plan, str]]
Lever = Callable[[Callable[[], Plan], Situation], Proposals]


def _require(condition: object, reason: str | None) -> None:
    if not condition:
        raise Blocked(reason)


def _split(best: Callable[[], Plan], at: Situation) -> Proposals:
    # A large batch is cut first, which makes every later trial cheap.
    if _regroups(best(), at) and at.start < at.batch:
        yield replace(best(), rows=at.start), f"{at.start} {at.unit} a call"


def _fusion(best: Callable[[], Plan], at: Situation) -> Proposals:
    _require(
        at.fuses and at.kernels and not best().bf16, "it serves graph models in full precision on the C++ back end"
    )
    _require(at.uniform and not at.mixes, at.mixes or "the batches differ in their fields or shapes")
    plan = replace(best(), traced=True, kernels=True, fused=True, rows=best().rows or at.start)
    yield plan, "the work on edges and on atoms runs tile by tile in a few kernels"


def _autograd(best: Callable[[], Plan], at: Situation) -> Proposals:
    _require(at.grad and not best().traced, "the call runs without it")
    yield replace(best(), autograd="frozen"), "parameters are frozen"
    yield replace(best(), autograd="off"), "the targets need no backward pass"


def _tracing(best: Callable[[], Plan], at: Situation) -> Proposals:
    _require(not best().fused, _IN_FUSION)
    _require(at.uniform, "the batches differ in their fields or shapes")
    rows = None if at.mixes else best().rows or at.start
    yield replace(best(), traced=True, rows=rows), "a recorded call is replayed; what does not change is hoisted"


def _kernels(best: Callable[[], Plan], at: Situation) -> Proposals:
    _require(not best().fused, _IN_FUSION)
    _require(not best().kernels, "they are kept")
    _require(at.kernels, "they need float32 or float64 on the C++ back end")
    _require(best().traced, "the model is not traced")
    yield replace(best(), kernels=True), "layers run in our kernels, each with the arithmetic that follows it"


def _lanes(best: Callable[[], Plan], at: Situation) -> Proposals:
    _require(best().lanes == 1, "they are kept")
    _require(at.device == "cpu" and at.threads > 1, "they need a CPU with several threads")
    _require(best().traced or not at.scratch, "the model keeps intermediate results between calls")
    rows = (best().rows or at.start) if _regroups(best(), at) else None
    if rows and rows * at.threads > at.room:
        rows = max(at.row, at.room // at.threads)
    _require((rows or at.batch) * at.threads <= at.room, "their activations would pass the memory budget")
    yield replace(best(), lanes=at.threads, rows=rows), f"{at.threads} single-threaded workers"
    if best().lanes == 1 and rows and rows >= 2 * at.row:
        # Past 64 MB, glibc hands a worker's memory back after each call, and it has to be faulted in again.
        yield replace(best(), lanes=at.threads, rows=max(at.row, rows // 4)), f"{at.threads} single-threaded workers"


def _regroups(plan: Plan, at: Situation) -> bool:
    return not at.mixes and (plan.traced or at.regroups_branching)


def _rows(best: Callable[[], Plan], at: Situation) -> Proposals:
    _require(_regroups(best(), at), at.mixes or "an untraced model may branch on its batch")
    start, most = best().rows or at.batch, max(at.row, min(at.most, -(-min(at.total, at.room) // best().lanes)))
    for factor in (2.0, 0.5) if at.device == "cpu" else (4.0,):
        rows, misses = start, 0
        while misses < 2 and rows != (rows := min(most, max(at.row, int(rows * factor)))):
            yield replace(best(), rows=rows), f"{rows} {at.unit} a call"
            misses = 0 if best().rows == rows else misses + 1
        if (best().rows or at.batch) != start:
            return


def _full_precision(best: Callable[[], Plan], at: Situation) -> Proposals:
    _require(best().bf16, "it is the default")
    kernels = at.kernels and best().traced
    yield replace(best(), bf16=False, kernels=kernels, fused=kernels and at.fuses), "float32 beats bfloat16 here"


def _compile(best: Callable[[], Plan], at: Situation) -> Proposals:
    _require(at.compile, "pass compile=True to try it")
    _require(best().traced, "the model is not traced")
    yield replace(best(), compiled=True, fused=False), "Inductor fuses the traced call"


def _graphs(best: Callable[[], Plan], at: Situation) -> Proposals:
    _require(not at.no_graphs, at.no_graphs)
    _require(not best().compiled, "they capture the model's own code, and compiled code is kept")
    yield replace(best(), graphs=True), "a run is replayed as one CUDA graph"


class Entry(NamedTuple):
    name: str
    lever: Lever
    least_gain: float = CLEARLY_FASTER  # below 1 for a lever that later ones build on
    hurried: bool = True  # False for those that users ask for by name
    main: bool = False  # it may gain severalfold, so the time already spent does not count against it


LEVERS = [
    Entry("rows per call", _split, 0.8),
    Entry("fusion", _fusion, 1.2, main=True),
    Entry("tracing and hoisting", _tracing, 0.7, main=True),
    Entry("lanes", _lanes, 0.9, main=True),
    Entry("kernels", _kernels, main=True),
    Entry("full precision", _full_precision),
    Entry("autograd", _autograd, 0.97),
    # One noisy timing must not cost a large gain in every later pass, so these two get a second trial.
    Entry("lanes", _lanes),
    Entry("kernels", _kernels),
    Entry("rows per call", _rows),
    Entry("lanes", _lanes),  # short calls queue for the GIL, so lanes may pay only now that there are more rows
    Entry("compile", _compile, hurried=False),
    Entry("CUDA graphs", _graphs, hurried=False),
]


def search(
    plan: Plan,
    seconds: float,
    at: Situation,
    trial: Callable[[Plan], float],
    has_time: Callable[[Plan, float, bool], bool] | None,
) -> tuple[Plan, float, list[Verdict]]:
    """Try the levers in turn, each on top of those kept so far. Returns the plan, its time and the verdicts.

    `trial` times a plan, or raises if it disagrees with the plain call. `has_time` is told the proposal, the
    best time so far, and whether the lever is a main one. Without it no choice depends on a timing: a lever is kept
    as soon as it agrees.
    """
    verdicts: dict[str, Verdict] = {}
    for name, lever, least_gain, hurried, main in LEVERS:
        before, kept, reason, closest = seconds, None, "there is nothing to try", None
        try:
            for proposal, description in lever(lambda: plan, at):  # noqa: B023 - it has to see the latest plan
                _require(not (hurried and has_time) or has_time(proposal, seconds, main), "planning ran out of time")
                took = trial(proposal)
                if has_time is None or took * least_gain < seconds:
                    plan, seconds, kept = proposal, took, description
                    if has_time is None and least_gain > 1:
                        break
                else:
                    reason, closest = "not clearly faster", max(closest or 0.0, before / took)
        except Exception as error:
            reason = reason if closest else describe(error)
        earlier = verdicts.get(name)
        if earlier and earlier.kept:
            verdicts[name] = Verdict(name, True, (earlier.gain or 1) * before / seconds, kept or earlier.reason)
        elif kept or closest or not (earlier and earlier.gain):
            verdicts[name] = Verdict(name, bool(kept), before / seconds if kept else closest, kept or reason)
    return plan, seconds, list(verdicts.values())


def describe(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return first_line if isinstance(error, Blocked) else f"it failed with {type(error).__name__}: {first_line}"
