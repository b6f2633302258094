"""Makes the metrics and the report of a pass from its statistics."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from ..report import Measure, Report
from ..report.measure import ratio
from ..runtime.columns import joined
from ..runtime.loading import NoBatches
from .accumulator import Share
from .metrics import EPSILON, Sums
from .scorer import Scorer, on_host, weighted_mean
from .spectrum import added
from .worst import worst_of

Measures = Mapping[str, Measure]  # over rows: one for each sample at each lead


@np.errstate(all="ignore")
def summarise(shares: Sequence[Share], scorer: Scorer, members: int, average: str, keep_worst: int) -> Report:
    """The report of a pass from its ranks' shares."""
    columns = on_host(joined(share.columns for share in shares))
    if "batch" not in columns:
        raise NoBatches("Validation loader produced only empty batches.")
    pooled: dict[str, np.ndarray] = {name: columns.pop(name).sum(0) for name in ("ranks", "covered") if name in columns}
    time = any(share.time for share in shares)
    if len(shares) > 1 or time:
        order = np.lexsort((columns["lead"], columns["position"], columns["batch"]))
        columns = {name: column[order] for name, column in columns.items()}
    lead = columns["lead"]
    starts = np.flatnonzero(lead == 0)  # of each sample's rows
    sums = Sums(columns)
    scored = np.sign(sums.all.points)
    batch = columns["batch"] * (lead.max() + 1) + lead  # a batch counts anew at each lead
    weights = scored / np.bincount(batch, scored).clip(1)[batch] if average == "batch" else scored

    measures = scorer.measures(sums, members, weights)
    repeated = [name for name in measures if name not in scorer.of_ensemble] if members > 1 else []
    if members > 1:
        measures["sample_spread"] = _sample_spread(sums, batch, weights)
    valid = {"valid_leads": _valid_leads(measures, scorer.threshold, lead, starts)} if scorer.threshold else {}
    by_sample = _by_sample(measures, starts)
    values = _values(by_sample)
    if members > 1:  # in flowpde's order
        values |= {f"mean_{name}": values[name] for name in repeated}
        values["sample_spread"] = values.pop("sample_spread")
    report = Report(values | _values(valid), by_sample | valid, columns["index"][starts])

    planes = scorer.channels.planes_by_field(columns["field"].shape[1])
    fields = {name: scorer.measures(Sums(columns, own, name), members, weights) for name, own in planes.items()}
    if fields:
        report.breakdowns["field"] = {name: _of_field(_by_sample(own, starts), time) for name, own in fields.items()}
    if time:
        every = measures | {f"{name}/{metric}": own[metric] for name, own in fields.items() for metric in own}
        every["blown_up"] = Measure(ratio, (~np.isfinite(sums.all.squared) * scored, scored))
        report.breakdowns["lead"] = _by_lead(every, lead)
    sample = (lead == 0).cumsum() - 1
    for name, chosen in _groups(shares, columns["batch"][starts], columns["position"][starts]).items():
        own_values = _values(measures, chosen[sample]) | _values(valid, chosen)
        report.breakdowns.setdefault("group", {})[name] = own_values
        report.metrics |= {f"{name}/{metric}": value for metric, value in own_values.items()}
    report.calibration = _calibration(pooled, sums) | _spectra(shares, scorer)
    report.fields = on_host(worst_of([share.worst for share in shares], keep_worst))
    return report


def _sample_spread(sums: Sums, batch: np.ndarray, weights: np.ndarray) -> Measure:
    """flowpde's definition: each batch's mean spread over its mean |target|."""
    spread, size, points = (
        np.bincount(batch, v)[batch] for v in (sums.members.spread, sums.all.target_absolute, sums.all.points)
    )
    terms = spread / np.maximum(size, EPSILON * points.clip(1)) * weights, weights
    return Measure(weighted_mean, terms, additive=False)


def _by_sample(measures: Measures, starts: np.ndarray) -> dict[str, Measure]:
    """With each sample's leads added up. They are not independent, so a standard error has to leave them out as one."""

    def added_up(measure: Measure) -> Measure:
        if not measure.additive or len(starts) == len(measure.terms[0]):
            return measure
        return measure._replace(terms=[np.add.reduceat(term, starts) for term in measure.terms])

    return {name: added_up(measure) for name, measure in measures.items()}


def _values(measures: Measures, rows: np.ndarray | None = None) -> dict[str, float]:
    return {name: measure.value(rows) for name, measure in measures.items()}


def _of_field(measures: Measures, with_errors: bool) -> dict[str, float]:
    errors = {f"{name}/standard_error": own.standard_error() for name, own in measures.items() if with_errors}
    return _values(measures) | errors


def _by_lead(measures: Measures, lead: np.ndarray) -> dict[str, dict[str, float]]:
    """The values and standard errors at each lead, counted from 1."""
    both = {name: _at_each_lead(measure, lead) for name, measure in measures.items()}
    columns = {name: values for name, (values, _) in both.items()}
    columns |= {f"{name}/standard_error": errors for name, (_, errors) in both.items()}
    rows = np.stack(list(columns.values()), 1).tolist()
    return {str(number): dict(zip(columns, row, strict=True)) for number, row in enumerate(rows, 1)}


def _at_each_lead(measure: Measure, lead: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`Measure.value` and `Measure.standard_error`, for all leads at once."""
    leads = lead.max() + 1
    if not measure.additive:
        return np.array([measure.value(lead == at) for at in range(leads)]), np.full(leads, np.nan)
    totals = [np.bincount(lead, term) for term in measure.terms]
    left_out = measure.formula(*(total[lead] - term for total, term in zip(totals, measure.terms, strict=True)))
    left_out = left_out[measure.scored]
    at = lead[measure.scored]
    count = np.bincount(at, minlength=leads)
    mean = np.bincount(at, left_out, leads) / count
    variance = np.bincount(at, (left_out - mean[at]) ** 2, leads) / count
    return measure.formula(*totals), np.where(count > 1, np.sqrt((count - 1) * variance), np.nan)


def _valid_leads(measures: Measures, threshold: Mapping[str, float], lead: np.ndarray, starts: np.ndarray) -> Measure:
    """How many leads each sample lasts before a metric first exceeds its threshold, or is NaN."""
    passed = np.zeros(len(lead), bool)
    for name, limit in threshold.items():
        errors = measures[name].per_sample() if name in measures else None
        if errors is None:
            usable = ", ".join(name for name, measure in measures.items() if measure.additive)
            raise ValueError(f"threshold names {name!r}; expected a metric with a value per sample: {usable}.")
        passed |= measures[name].scored & ~(errors <= limit)
    lasted = np.minimum.reduceat(np.where(passed, lead, np.inf), starts)
    leads = np.diff(starts, append=len(lead))
    return Measure(ratio, (np.minimum(lasted, leads), np.ones(len(starts))), ideal=float(leads.max()))


def _groups(shares: Sequence[Share], batch: np.ndarray, position: np.ndarray) -> dict[str, np.ndarray]:
    """Which samples each group has. A label of None is in no group."""
    labels = {sample: str(label) for share in shares for sample, label in share.groups.items() if label is not None}
    if not labels:
        return {}
    own = np.array([labels.get(sample) for sample in zip(batch.tolist(), position.tolist(), strict=True)], object)
    return {name: own == name for name in sorted(set(labels.values()))}


def _calibration(pooled: Mapping[str, np.ndarray], sums: Sums) -> dict[str, list[float]]:
    """An ensemble's rank histogram and reliability curve."""
    if not pooled:
        return {}
    points = sums.all.points.sum() + 0 * sums.columns["l1_error"].sum()  # the zero carries a NaN over
    return {
        "rank_histogram": (pooled["ranks"] / points).tolist(),
        "nominal": [tenths / 10 for tenths in range(1, 10)],
        "empirical": (pooled["covered"] / points).tolist(),
    }


def _spectra(shares: Sequence[Share], scorer: Scorer) -> dict[str, list[float]]:
    """Each field's mean power by wavenumber."""
    total = functools.reduce(added, (share.spectra for share in shares), None)
    if total is None:
        return {}
    prediction, target, count = total.numpy()
    fields = scorer.channels.planes_by_field(len(count)) or {"all": np.arange(len(count))}
    return {
        f"spectrum/{side}/{name}": (power[own].sum(0) / count[own, 0].sum()).tolist()
        for name, own in fields.items()
        for side, power in (("prediction", prediction), ("target", target))
    }
