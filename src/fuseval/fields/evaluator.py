"""What the evaluators of fields share: their arguments on batches, units and metrics, and the pass."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Integral
from typing import Any

from torch import Tensor

from ..report.naming import listed
from ..runtime.evaluator import Evaluator
from ..runtime.passes import Pass
from ..runtime.runtime import Open, Runtime
from . import well
from .accumulator import Accumulator, Share
from .batches import Key, Reader
from .channels import TargetFields, checked_fields
from .draws import Draws
from .layouts import check_layout
from .samples import Samples
from .scorer import Scorer
from .summary import summarise
from .truth import Pair
from .workload import RowWorkload


class MetricList(list[Any]):
    """A list that also answers to `.metrics`, as flowpde's `EvalMetrics` does."""

    @property
    def metrics(self) -> list[Any]:
        return list(self)


class SurrogateEvaluator(Evaluator):
    """Runs a model over a loader and scores its fields. All arguments are attributes, read anew on each call.

    Args:
        target_key, condition_key: where a batch holds them: a key, or an index into a tuple.
        prepare: a function from a batch to `(condition, target)`, in place of the two keys.
        layout: of the target: "bc*", "b*c", "btc*" or "bt*c", where * is the grid. By default channels come first.
        mask_key: where a batch holds a mask that is True or 1 at the points to score.
        weights, weight_key: the areas or volumes of the grid's points, or where a batch holds them.
        groups: a batch key, or a label for each sample of the data set. Adds `"<group>/<metric>"`.
        normalizer: a mean and a std per channel, or an object that maps back to physical units.
        denormalize: a function back to physical units, in place of `normalizer`.
        target_normalized: False if the loader's targets are already in physical units.
        target_fields: the fields' names in channel order, or a dict of their channel counts.
        average: "sample" weighs every sample the same; "batch" every batch, as flowpde does.
        spacing: of the grid, for `h1_physical`; by default that of a unit domain.
        bands: the wavenumbers at which the middle spectral band starts and ends.
        spectra: keep the power spectra of prediction and target in the report.
        keep_worst: how many of the worst samples the report keeps whole, for its plot.
        tune, compile, precision, graphs, process_group, progress: see `Options`.
    """

    ensemble_size = 1

    def __init__(
        self,
        data_loader: Iterable[Any],
        *,
        target_key: Key | None = None,
        condition_key: Key | None = None,
        prepare: Callable[[Any], tuple[Any, Tensor]] | None = None,
        max_batches: int | None = None,
        layout: str | None = None,
        mask_key: Key | None = None,
        weights: Any = None,
        weight_key: Key | None = None,
        groups: str | Sequence[Any] | None = None,
        normalizer: Any = None,
        denormalize: Callable[..., Tensor] | None = None,
        target_normalized: bool = True,
        target_fields: TargetFields = None,
        metrics: Any = None,
        average: str = "sample",
        spacing: float | Sequence[float] | None = None,
        bands: Sequence[float] = (4, 12),
        spectra: bool = False,
        keep_worst: int = 0,
        seed: int = 0,
        tune: bool = True,
        compile: bool = False,
        precision: str = "full",
        graphs: bool | None = None,
        process_group: Any = None,
        progress: bool | None = None,
    ) -> None:
        self.data_loader = data_loader
        self.target_key = "target" if target_key is None else target_key
        self.condition_key = "input" if condition_key is None else condition_key
        self.prepare = prepare
        self.max_batches = max_batches
        self.layout = layout
        self.mask_key = mask_key
        self.weights = weights
        self.weight_key = weight_key
        self.groups = groups
        self.normalizer = normalizer
        self.denormalize = denormalize
        self.target_normalized = target_normalized
        self.target_fields = checked_fields(target_fields)
        self.metrics = MetricList(listed(metrics or ["rel_l2"]))
        self.average = average
        self.spacing = spacing
        self.bands = bands
        self.spectra = spectra
        self.keep_worst = keep_worst
        self.seed = seed
        self.runtime = Runtime(tune, compile, precision, graphs, process_group, progress)
        self._scorer()

    def __call__(self) -> dict[str, float]:
        self._report = None
        workload = self._workload(self._scorer())
        scorer = workload.scorer

        def score(pairs: Iterator[Pair]) -> Share:
            accumulator = Accumulator(scorer, self.keep_worst, self.spectra)
            for members, truth in pairs:
                accumulator.add(members, truth)
            return accumulator.close()

        shares = self.runtime.run(workload, self._open(workload), self.seed, score, self._pairs)
        self._report = summarise(shares, scorer, self.ensemble_size, self.average, self.keep_worst)
        return dict(self._report.metrics)

    def predictions(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each batch's prediction and target in physical units; lead by lead and mesh by mesh, if it has those.

        Samples of a flow have their members on a first axis: `(E, B, C, *grid)`. The model is as you left it between
        items. Every process yields all of them.
        """
        workload = self._workload(self._scorer())

        def physical(pairs: Iterator[Pair]) -> Iterator[tuple[Tensor, Tensor]]:
            for members, truth in pairs:
                members, target = workload.scorer.physical(members, truth)
                members = truth.layout.as_given(members, 2)
                yield members if workload.samples else members[0], truth.layout.as_given(target)

        return self.runtime.iterate(workload, self._open(workload), self.seed, physical, self._pairs)

    def _workload(self, scorer: Scorer) -> RowWorkload:
        raise NotImplementedError

    def _batches(self, workload: Any, batches: Iterator[Samples]) -> Iterator[Any]:
        """What `_pairs` takes, made of this rank's batches."""
        raise NotImplementedError

    def _pairs(self, one: Pass[Draws], batches: Iterator[Any]) -> Iterator[Pair]:
        for draws, outputs in one.map(batches):
            for expected, rows in draws.split(outputs):
                yield from expected.pairs(rows)

    def _open(self, workload: RowWorkload) -> Open[Any]:
        reader = self._reader(workload)
        return self.runtime.read(
            self.data_loader, self.seed, self.max_batches, lambda batches: self._batches(workload, reader.read(batches))
        )

    def _reader(self, workload: RowWorkload) -> Reader:
        return Reader(
            workload.scorer,
            condition_key=self.condition_key,
            target_key=self.target_key,
            prepare=self.prepare,
            layout=self.layout,
            mask_key=self.mask_key,
            weights=self.weights,
            weight_key=self.weight_key,
            groups=self.groups,
            normalization=self.normalizer if self._normalizes_inputs() else None,
            optional_condition=workload.optional_condition,
        )

    def _well_dataset(self) -> Any:
        """The Well's data set, if that is what the loader reads and the user has not said how to read its batches."""
        return well.well_dataset(self.data_loader) if self.prepare is None and self.target_key == "target" else None

    def _normalizer(self) -> Any:
        given = self.normalizer is not None or self.denormalize is not None
        return self.normalizer if given else getattr(self._well_dataset(), "norm", None)

    def _normalizes_inputs(self) -> bool:
        """The Well validates on raw fields, with the normalization of its training set."""
        dataset = self._well_dataset()
        return dataset is not None and dataset.norm is None and well.is_well_normalization(self.normalizer)

    def _scorer(self) -> Scorer:
        """Check the attributes, and read those that concern scoring."""
        self._check_choice("average")
        self._check_count("keep_worst", 0, optional=True)
        check_layout(self.layout)
        if self.weights is not None and self.weight_key is not None:
            raise ValueError("pass either weights= or weight_key=, not both.")
        dataset = self._well_dataset()
        fields = self.target_fields or (None if dataset is None else well.field_names(dataset))
        normalized = self.target_normalized and not self._normalizes_inputs()
        scorer = Scorer(
            self.metrics, self._normalizer(), fields, self.denormalize, normalized, self.spacing, self.bands
        )
        scorer.check_members(self.ensemble_size)
        scorer.needs |= {"spectra"} if self.spectra else set()
        return scorer

    def _check_choice(self, name: str) -> None:
        if getattr(self, name) not in ("sample", "batch"):
            raise ValueError(f"{name} is {getattr(self, name)!r}; expected 'sample' or 'batch'.")

    def _check_count(self, name: str, least: int, optional: bool = False) -> None:
        value = getattr(self, name)
        if not ((optional and value is None) or (isinstance(value, Integral) and int(value) >= least)):
            raise ValueError(f"{name} is {value!r}; expected a whole number of at least {least}.")
