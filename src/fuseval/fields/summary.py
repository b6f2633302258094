"""Makes the metrics and the report of a pass from its statistics."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from ..report import Measure, Report
from ..report.measure import jackknife, ratio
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
    pooled = {name: columns.pop(name).sum(0) for name in ("ranks", "covered") if name in columns}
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
    by_sample = {name: _by_sample(measure, starts) for name, measure in measures.items()}
    values = {name: measure.value() for name, measure in by_sample.items()}
    if members > 1:  # in flowpde's order
        values |= {f"mean_{name}": values[name] for name in repeated}
        values["sample_spread"] = values.pop("sample_spread")
    report = Report(values, by_sample, columns["index"][starts])
    valid = {}
    if scorer.threshold:
        valid["valid_leads"] = _valid_leads(measures, scorer.threshold, lead, starts)
        report.measures |= valid
        report.metrics["valid_leads"] = valid["valid_leads"].value()

    planes = scorer.channels.planes_by_field(columns["field"].shape[1])
    fields = {name: scorer.measures(Sums(columns, own, name), members, weights) for name, own in planes.items()}
    for name, own in fields.items():
        whole = {metric: _by_sample(measure, starts) for metric, measure in own.items()}
        report.breakdowns.setdefault("field", {})[name] = _values(whole, slice(None), errors=time)
    if time:
        every = measures | {f"{name}/{metric}": own[metric] for name, own in fields.items() for metric in own}
        every["blown_up"] = Measure(ratio, (~np.isfinite(sums.all.squared) * scored, scored))
        leads = np.split(lead.argsort(kind="stable"), np.bincount(lead).cumsum()[:-1])
        report.breakdowns["lead"] = {str(at): _values(every, rows, errors=True) for at, rows in enumerate(leads, 1)}

    sample = (lead == 0).cumsum() - 1
    for name, chosen in _groups(shares, columns["batch"][starts], columns["position"][starts]).items():
        own_values = _values(measures, chosen[sample]) | _values(valid, chosen)
        report.breakdowns.setdefault("group", {})[name] = own_values
        report.metrics |= {f"{name}/{metric}": value for metric, value in own_values.items()}
    if pooled:
        points = sums.all.points.sum() + 0 * columns["l1_error"].sum()  # the zero carries a NaN over
        report.calibration["rank_histogram"] = (pooled["ranks"] / points).tolist()
        report.calibration |= {
            "nominal": [i / 10 for i in range(1, 10)],
            "empirical": (pooled["covered"] / points).tolist(),
        }
    report.calibration |= _spectra(shares, scorer)
    report.fields = on_host(worst_of([share.worst for share in shares], keep_worst))
    return report


def _sample_spread(sums: Sums, batch: np.ndarray, weights: np.ndarray) -> Measure:
    """flowpde's definition: each batch's mean spread over its mean |target|."""
    spread, size, points = (
        np.bincount(batch, v)[batch] for v in (sums.members.spread, sums.all.target_absolute, sums.all.points)
    )
    terms = spread / np.maximum(size, EPSILON * points.clip(1)) * weights, weights
    return Measure(weighted_mean, terms, additive=False)


def _by_sample(measure: Measure, starts: np.ndarray) -> Measure:
    """With each sample's leads added up. They are not independent, so a standard error has to leave them out as one."""
    if not measure.additive or len(starts) == len(measure.terms[0]):
        return measure
    return measure._replace(terms=[np.add.reduceat(term, starts) for term in measure.terms])


def _values(measures: Measures, rows: np.ndarray | slice, errors: bool = False) -> dict[str, float]:
    parts = {name: measure._replace(terms=[term[rows] for term in measure.terms]) for name, measure in measures.items()}
    values = {name: part.value() for name, part in parts.items()}
    if errors:
        values |= {f"{name}/standard_error": jackknife(part.leave_one_out(part.scored)) for name, part in parts.items()}
    return values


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
