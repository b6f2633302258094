"""The error metrics: formulas over the kernel's sums, or functions of all the pairs."""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..ops import error_stats
from ..ops.scoring.error_stats import ErrorStats
from ..report.measure import Measure, ratio, root_ratio
from ..report.naming import named
from ..runtime.background.settings import SETTINGS, Setting
from .conventions import TARGETS
from .pairs import scored

Metric = Callable[[Tensor, Tensor], float]


def _largest(maximum: np.ndarray, components: np.ndarray) -> float:
    return maximum.max() if components.any() else np.nan


def _explained(squared: Any, label: Any, label_squared: Any, count: Any) -> Any:
    return 1 - squared / (label_squared - label**2 / count)


def _r2(s: ErrorStats) -> Measure:
    # About the overall mean, so that total energies don't cancel.
    n = s.components.clip(1)
    label = s.label - s.components * (s.label.sum() / s.components.sum())
    terms = s.squared, label, s.label_squared - s.label**2 / n + label**2 / n, s.components
    return Measure(_explained, terms, ideal=1, alone=bool(n.max() > 1))


def _relative(squared: Any, label_squared: Any, count: Any) -> Any:
    return np.sqrt(squared / label_squared)


FORMULAS: dict[str, Callable[[ErrorStats], Measure]] = {
    "mae": lambda s: Measure(ratio, (s.absolute, s.components)),
    "mse": lambda s: Measure(ratio, (s.squared, s.components)),
    "rmse": lambda s: Measure(root_ratio, (s.squared, s.components)),
    "bias": lambda s: Measure(ratio, (s.error, s.components)),
    "max": lambda s: Measure(_largest, (s.maximum, s.components), additive=False),
    "r2": _r2,
    "rel_rmse": lambda s: Measure(_relative, (s.squared, s.label_squared, s.components)),
    "norm_mae": lambda s: Measure(ratio, (s.norm, s.vectors)),
    "norm_rmse": lambda s: Measure(root_ratio, (s.squared, s.components / 3)),
    "cosine_error": lambda s: Measure(ratio, (s.cosine, s.vectors)),
}
OF_VECTORS = frozenset({"norm_mae", "norm_rmse", "cosine_error"})


def _p95(prediction: Tensor, label: Tensor) -> float:
    errors = (prediction.detach().cpu().double() - label.detach().cpu()).abs().numpy()
    return float(np.quantile(errors, 0.95)) if errors.size else np.nan


def _by_formulas(names: Sequence[str], prediction: Tensor, label: Tensor) -> dict[str, float]:
    vectors = not OF_VECTORS.isdisjoint(names)
    if prediction.shape != label.shape or (vectors and label.numel() % 3):
        raise ValueError(f"the predictions have shape {tuple(prediction.shape)} and the labels {tuple(label.shape)}.")
    rows = [values.reshape(-1, 3 if vectors else 1) for values in (prediction, label)]
    stats = ErrorStats(*error_stats(rows[0], rows[1], vectors=vectors).cpu().numpy().T)
    with np.errstate(all="ignore"):
        if "r2" in names:  # one running sum of squares loses an offset label's variance
            mean = float(stats.label[0] / stats.components[0])
            centred = ErrorStats(
                *error_stats(rows[0], rows[1].cpu().double().sub(mean).to(rows[1].device)).cpu().numpy().T
            )
            shifted = stats._replace(label=centred.label, label_squared=centred.label_squared)
        return {name: FORMULAS[name](shifted if name == "r2" else stats).value() for name in names}


def _by_formula(name: str, prediction: Tensor, label: Tensor) -> float:
    return _by_formulas([name], prediction, label)[name]


_BUILT_IN: dict[str, Metric] = {name: functools.partial(_by_formula, name) for name in FORMULAS} | {"p95": _p95}
_REGISTERED: dict[str, Metric] = {name: _BUILT_IN[name] for name in ("mae", "mse", "rmse")}


def register_metric(name: str) -> Callable[[Metric], Metric]:
    """A decorator that names a function `(prediction, label) -> float` of flat tensors. Case is ignored.

    It may take the name of a built-in metric, except `mae`, `mse` and `rmse`.
    """

    def register(function: Metric) -> Metric:
        if _REGISTERED.setdefault(name.lower(), function) is not function:
            raise KeyError(f"metric {name!r} is already registered.")
        return function

    return register


def _users_metrics() -> dict[str, Metric]:
    return {name: function for name, function in _REGISTERED.items() if function is not _BUILT_IN.get(name)}


def _adopt_metrics(metrics: dict[str, Metric]) -> None:
    _REGISTERED.update(metrics)


SETTINGS.append(Setting(_users_metrics, _adopt_metrics))


def get_metric(name: str) -> Metric:
    """The function `(prediction, label) -> float` of that name."""
    function = _REGISTERED.get(name.lower()) or _BUILT_IN.get(name.lower())
    if function is None:
        raise KeyError(f"unknown metric {name!r}; choose from {', '.join(available_metrics())}.")
    return function


def available_metrics() -> list[str]:
    return sorted(_REGISTERED.keys() | _BUILT_IN.keys())


class NamedMetric(NamedTuple):
    """A metric under the name that it is reported by."""

    name: str
    function: Metric

    def value(self, prediction: Tensor, label: Tensor) -> float:
        result: Any = self.function(prediction.clone(), label.clone())  # it may work in place
        if result is None or math.prod(getattr(result, "shape", ())) != 1:
            found = "None" if result is None else f"shape {tuple(result.shape)}"
            raise ValueError(f"metric {self.name!r} returned {found}; expected one number for all the pairs.")
        return float(result)


def is_built_in(metric: NamedMetric) -> bool:
    return metric.function is _BUILT_IN.get(metric.name.lower())


def formula_name(metric: NamedMetric) -> str | None:
    """The metric's key in `FORMULAS`; None if it needs all the pairs."""
    key = metric.name.lower()
    return key if key in FORMULAS and is_built_in(metric) else None


def is_by_target(metrics: Any, targets: Collection[str] = ()) -> bool:
    """Whether `metrics` is a dict by target, rather than one that names functions."""
    if not isinstance(metrics, Mapping):
        return False
    return any(key in TARGETS or key in targets or not callable(value) for key, value in metrics.items())


def metrics_by_target(metrics: Any, targets: Collection[str]) -> dict[str, list[NamedMetric]]:
    """Metrics that are not given by target apply to every one, but those of vectors only to forces and dipoles."""
    out = {}
    by_target = is_by_target(metrics, targets)
    for target in targets:
        functions = named(metrics.get(target, ()) if by_target else metrics)
        chosen = [NamedMetric(name, get_metric(name) if own is None else own) for name, own in functions.items()]
        if target in TARGETS and TARGETS[target].width != 3:
            unfit = [metric for metric in chosen if formula_name(metric) in OF_VECTORS]
            if unfit and by_target:
                raise ValueError(f"{unfit[0].name} compares vectors, which {target} is not.")
            chosen = [metric for metric in chosen if metric not in unfit]
        out[target] = chosen
    return out


def score(pairs: Mapping[str, tuple[Tensor, Tensor]], metrics: Any) -> dict[str, float]:
    """Reduce pairs to `{"<target>_<metric>": value}`.

    `metrics` holds names, functions `(prediction, label) -> float` and dicts of functions by name. It is a list for
    all targets, or a dict of lists by target.
    """
    out = {}
    for target, chosen in metrics_by_target(metrics, pairs).items():
        keys = list(map(formula_name, chosen))
        sums = _by_formulas([key for key in keys if key], *pairs[target]) if any(keys) else {}
        for metric, key in zip(chosen, keys, strict=True):
            out[f"{target}_{metric.name}"] = sums[key] if key else metric.value(*scored(*pairs[target]))
    return out
