"""`fuseval eval`: trained potentials against the labels of a file."""

import argparse
import contextlib
import functools
import itertools
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import torch
import torch.distributed as dist
from tqdm import tqdm

from ..atomistic.committee import mean_of, spread_of, tracking
from ..atomistic.conventions import MECHANICAL
from ..atomistic.model_energies import energies_of
from ..integrations.calculation import Calculation, Outcome, default_dtype
from ..integrations.files import frames, opened_for_writing
from ..integrations.labels import Frame, atoms_of, group_of
from ..integrations.models import loader_of
from ..integrations.pairing import labelled_targets
from ..integrations.spool import Spool
from ..integrations.survey import Survey
from ..integrations.written import as_xyz, two_sides, with_outcome, without_ours
from ..report import Report
from ..report.ranking import Ranking
from ..report.tables import Table, as_json
from ..report.units import heading, shown
from ..runtime.ranks import Ranks
from .score import Scoring

SOME_LEFT_OUT = 3  # the exit status; 1 is bad input, and 2 a bad command line
_NAMED_FRAMES = 20  # of those that are left out; `--write` records them all
_ROUND = 32  # frames that each rank predicts between two exchanges
_COMMITTEE = "committee"
_OTHER_FORMATS = ".traj", ".db", ".json", ".aselmdb"


def run(options: argparse.Namespace) -> int:
    _require_sense(options)
    scoring = Scoring(options, from_model=True)
    with contextlib.ExitStack() as stack:
        ranks = stack.enter_context(_ranks())
        loaders = [loader_of(model, _device(options.device), options.head) for model in options.models]
        images: Spool[Frame] = stack.enter_context(contextlib.closing(Spool()))
        labelled = _read(options, scoring, images)
        if not labelled and not options.write:
            raise ValueError(f"{options.file} has no labels; name them with --ref-energy and so on, or add --write")
        targets = _targets(labelled, images, bool(options.write))
        members = [stack.enter_context(contextlib.closing(Spool[Outcome]())) for _ in loaders]
        for name, load, member in zip(options.models, loaders, members, strict=True):
            with default_dtype(torch.get_default_dtype()), contextlib.redirect_stdout(sys.stderr):
                calculator = _loaded(name, load)
                if options.e0 == "model" and member is members[0]:
                    scoring.table = energies_of(calculator, options.head)
                write = options.write and member is members[-1] and not ranks.rank
                with opened_for_writing(options.write) if write else contextlib.nullcontext() as file:
                    sink = _Sink(member, members[:-1], images, file, options.committee)
                    _predict(name, calculator, images, targets, ranks, sink)
        if ranks.rank:
            return 0
        left_out = _name_left_out(options.models, members)
        if labelled:
            _show(options, scoring, images, members)
        else:
            print(f"{options.file} has no labels to score; the predictions are in {options.write}", file=sys.stderr)
        return SOME_LEFT_OUT if left_out else 0


def _require_sense(options: argparse.Namespace) -> None:
    if len({*options.models, _COMMITTEE}) <= len(options.models):
        raise ValueError(f"the models are {', '.join(options.models)}; give each once")
    if options.committee and len(options.models) < 2:
        raise ValueError("--committee needs two models or more")
    if options.plot and len(options.models) > 1 and not options.committee:
        raise ValueError("--plot draws one model, or the mean of a --committee")
    if options.write and Path(options.write).suffix.lower() in _OTHER_FORMATS:
        raise ValueError(f"--write makes extended XYZ, which ASE would not expect in {options.write}; end it in .xyz")
    for output in filter(None, (options.write, options.plot)):
        if not Path(output).parent.is_dir():
            raise ValueError(f"the folder of {output} does not exist")
        for source in (options.file, *options.models):
            if Path(output).exists() and Path(source).exists() and Path(output).samefile(source):
                raise ValueError(f"writing {output} would overwrite {source}; choose another name")


@contextlib.contextmanager
def _ranks() -> Iterator[Ranks]:
    """Those that `torchrun` has started. They exchange only arrays on the host."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "LOCAL_RANK" not in os.environ:
        yield Ranks()
        return
    dist.init_process_group("gloo")
    try:
        yield Ranks(dist.group.WORLD)
    finally:
        dist.destroy_process_group()


def _device(given: str | None) -> str | None:
    """Under `torchrun`, each rank takes its own GPU."""
    if given in (None, "cuda") and "LOCAL_RANK" in os.environ and torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    try:
        torch.empty(0, device=given)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"--device {given} can't be used: {str(error).splitlines()[0]}") from error
    return given


def _read(options: argparse.Namespace, scoring: Scoring, images: Spool[Frame]) -> list[str]:
    """Parse the file, and return the targets that it has labels for. Unclear labels show before any model runs."""
    survey = Survey(scoring.named[:1])
    grouped = False
    for frame in tqdm(frames(options.file, scoring.by), "reading", unit=" frames", delay=1, leave=False, disable=None):
        frame = without_ours(frame)
        survey.add([frame])
        images.append(frame)
        grouped |= group_of(frame.values, scoring.by) is not None
    scoring.require_groups(grouped, survey)
    return labelled_targets(survey)


def _targets(labelled: Sequence[str], images: Iterable[Frame], write: bool) -> list[str]:
    targets = list(dict.fromkeys([*MECHANICAL * write, *labelled]))
    periodic = any(frame.pbc.any() for frame in images)
    return [target for target in targets if target != "stress" or periodic]


def _loaded(name: str, load: Callable[[], Any]) -> Any:
    try:
        return load()
    except ImportError:
        raise
    except Exception as error:  # each package raises its own kinds
        cause = error if isinstance(error, ValueError) else repr(error)
        raise ValueError(f"{name} can't be loaded: {cause!s:.400}") from error


def _for_all(outcomes: Sequence[Outcome]) -> Any:
    """Each model's predictions; or a cause, as the models are compared on the frames that all of them take."""
    return next((outcome for outcome in outcomes if isinstance(outcome, str)), outcomes)


class _Sink:
    """Keeps a model's outcomes. Given a file, it writes each frame as soon as this, the last model, is done with it."""

    def __init__(
        self,
        member: Spool[Outcome],
        earlier: Sequence[Spool[Outcome]],
        images: Spool[Frame],
        file: TextIO | None,
        committee: bool,
    ) -> None:
        self.member = member
        self.rows = zip(images, *earlier, strict=True)
        self.file = file
        self.committee = committee

    def __call__(self, outcome: Outcome) -> None:
        self.member.append(outcome)
        if self.file is None:
            return
        frame, *earlier = next(self.rows)
        members = _for_all([*earlier, outcome])
        if isinstance(members, str):
            frame = with_outcome(frame, members)
        else:
            if self.committee or not earlier:
                frame = with_outcome(frame, mean_of(members))
            for number, values in enumerate(members if earlier else (), 1):
                frame = with_outcome(frame, values, number)
        self.file.write(as_xyz(frame))


def _predict(
    name: str, calculator: Any, images: Spool[Frame], targets: Sequence[str], ranks: Ranks, sink: _Sink
) -> None:
    """Ranks take the frames in turn, and pass their outcomes to the first in rounds."""
    offered = getattr(calculator, "implemented_properties", MECHANICAL)
    targets = [target for target in targets if target in offered or target not in MECHANICAL]
    per_round = _ROUND if ranks.size > 1 else 1
    rounds = iter(range(0, len(images), per_round * ranks.size))
    mine: list[Outcome] = []
    bar = tqdm(None, Path(name).name, len(images), unit=" frames", leave=False, disable=True if ranks.rank else None)

    def exchange() -> None:
        shares = ranks.gather(mine.copy, torch.device("cpu"))
        mine.clear()
        for outcome in itertools.chain(*itertools.zip_longest(*shares)):
            if outcome is not None and not ranks.rank:
                sink(outcome)
                bar.update()

    def take(outcome: Outcome) -> None:
        mine.append(outcome)
        if len(mine) == per_round:
            next(rounds)
            exchange()

    with bar:
        share = itertools.islice(images, ranks.rank, None, ranks.size)
        Calculation(calculator, targets, take).run(map(atoms_of, share), len(images) // ranks.size)
        for _ in rounds:
            exchange()


def _name_left_out(models: Sequence[str], members: Sequence[Spool[Outcome]]) -> int:
    count = 0
    for number, outcomes in enumerate(zip(*members, strict=True)):
        causes = [(model, cause) for model, cause in zip(models, outcomes, strict=True) if isinstance(cause, str)]
        count += bool(causes)
        if causes and count <= _NAMED_FRAMES:
            print("frame {} is left out: {}: {}".format(number, *causes[0]), file=sys.stderr)
    if count == len(members[0]):
        raise ValueError(f"all {count} frames were left out")
    if count:
        print(f"{count} of {len(members[0])} frames were left out", file=sys.stderr)
    return count


def _sides(
    images: Spool[Frame], members: Sequence[Spool[Outcome]], pick: Callable[[Any], Outcome]
) -> Iterator[tuple[Frame, Frame]]:
    """What `fuseval score` would read from the written file."""
    for frame, *outcomes in zip(images, *members, strict=True):
        found = _for_all(outcomes)
        yield two_sides(with_outcome(frame, found if isinstance(found, str) else pick(found)))


def _show(
    options: argparse.Namespace, scoring: Scoring, images: Spool[Frame], members: Sequence[Spool[Outcome]]
) -> None:
    def report_of(pick: Callable[[Any], Outcome], **changes: Any) -> Report:
        return scoring.report([options.file], _sides(images, members, pick), ours=True, **changes)

    reports = {
        name: report_of(functools.partial(_nth, number), plot=len(members) == 1)
        for number, name in enumerate(options.models)
    }
    if len(reports) == 1:
        scoring.show(reports[options.models[0]])
        return
    spreads = {}
    if options.committee:
        errors = report_of(mean_of, metrics=["rmse"], plot=False)
        spreads = {target: _tracking(target, errors, images, members, scoring.per_atom) for target in errors.counts}
        reports[_COMMITTEE] = report_of(mean_of)
    ranking = Ranking(reports)
    content = {
        "models": {name: json.loads(report.to_json()) for name, report in reports.items()},
        "differences": {
            name: {metric: row._asdict() for metric, row in comparison.items()}
            for name, comparison in ranking.differences.items()
        },
        "spread": spreads,
    }
    tables = ranking.tables() + ([_spread_table(spreads, reports[_COMMITTEE])] if spreads else [])
    scoring.print(as_json(content) if options.json else scoring.formatted(tables))


def _nth(number: int, outcomes: Sequence[Outcome]) -> Outcome:
    return outcomes[number]


def _tracking(
    target: str, report: Report, images: Spool[Frame], members: Sequence[Spool[Outcome]], per_atom: bool
) -> dict[str, float]:
    spreads = []
    for frame, *outcomes in zip(images, *members, strict=True):
        found = _for_all(outcomes)
        divisor = len(frame.numbers) if per_atom and target == "energy" else 1
        spreads.append(np.nan if isinstance(found, str) else spread_of(found, target) / divisor)
    return tracking(np.array(spreads), report.per_sample[f"{target}_rmse"])


def _spread_table(spreads: dict[str, dict[str, float]], report: Report) -> Table:
    rows = [
        (
            heading(target, report.units),
            shown(row["spread"], target, report.units),
            shown(row["error"], target, report.units),
            row["ratio"],
            row["rank_correlation"],
        )
        for target, row in spreads.items()
    ]
    return [(_COMMITTEE, "spread", "error", "spread / error", "rank correlation"), *rows]
