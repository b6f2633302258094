"""Figures of a report. They are made without pyplot, so they need no display and change no global state."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .results import Path, Report, Sweep

try:
    from matplotlib.colors import LogNorm
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator
except ImportError as error:
    raise ImportError("plots need matplotlib: pip install matplotlib") from error

_WIDTH = 12.0
_TEXT: dict[str, Any] = {"parse_math": False, "fontsize": 10}  # a dollar sign in a user's name is not TeX


def _fields(report: Report, figure: Any) -> None:
    """The first channel of each kept sample; of a volume, its middle slice."""
    kept = report.fields
    names = ["target", "prediction", "error"] + ["spread"] * ("spread" in kept)
    channel = ", channel 0" if kept["target"].ndim > 2 and kept["target"].shape[1] > 1 else ""
    lines = kept["target"].ndim <= 3
    grid = figure.subplots(len(kept["index"]), 2 if lines else len(names), squeeze=False)
    for row, axes in enumerate(grid):
        values = {name: kept[name][row] for name in names if name in kept}
        values = {name: value[0] if value.ndim > 1 else value for name, value in values.items()}
        values["error"], title = values["prediction"] - values["target"], f"sample {kept['index'][row]}{channel}"
        if lines:
            for name in names:
                axes[int(name in ("error", "spread"))].plot(values[name], label=name, color=f"C{names.index(name)}")
            for axis in axes:
                axis.set_title(title, **_TEXT)
                axis.legend(fontsize=8)
            continue
        both = np.ma.masked_invalid([values["target"], values["prediction"]]).compressed()
        reach = np.ma.masked_invalid(abs(values["error"])).filled(0).max() or 1
        shared = {"vmin": both.min(), "vmax": both.max()} if both.size else {}
        styles: dict[str, Any] = {
            "error": {"cmap": "RdBu_r", "vmin": -reach, "vmax": reach},
            "spread": {"cmap": "magma"},
        }
        for name, axis in zip(names, axes, strict=True):
            value = values[name]
            image = axis.imshow(value[len(value) // 2] if value.ndim == 3 else value, **styles.get(name, shared))
            axis.set(xticks=[], yticks=[])
            axis.set_title(f"{name}, {title}", **_TEXT)
            figure.colorbar(image, cax=axis.inset_axes((1.03, 0, 0.05, 1)))


def _parity(report: Report, figure: Any) -> None:
    """Points while they can be told apart, and their density beyond that."""
    for axis, (target, pair) in zip(
        figure.subplots(1, len(report.pairs), squeeze=False)[0], report.pairs.items(), strict=True
    ):
        finite = np.isfinite(pair).all(0)
        prediction, label = (np.asarray(values[finite], float) for values in pair)
        low, high = (min(label.min(), prediction.min()), max(label.max(), prediction.max())) if finite.any() else (0, 1)
        margin = 0.03 * (high - low) or 1
        span = low - margin, high + margin
        if len(label) <= 2000:
            axis.scatter(label, prediction, s=8, alpha=0.6, linewidths=0)
        else:
            image = axis.hist2d(label, prediction, 150, range=(span, span), norm=LogNorm(), rasterized=True)[3]
            figure.colorbar(image, ax=axis, shrink=0.7, label="points")
        axis.plot(span, span, color="0.4", linewidth=0.6)
        axis.set(xlim=span, ylim=span, aspect="equal", xlabel="reference", ylabel="prediction")
        axis.xaxis.set_major_locator(MaxNLocator(4))
        axis.set_title(target + (f" ({(~finite).sum()} not finite)" if not finite.all() else ""), **_TEXT)


def _calibration(report: Report, figure: Any) -> None:
    ranks, curve = figure.subplots(1, 2)
    shares = report.calibration["rank_histogram"]
    ranks.bar(range(len(shares)), shares)
    ranks.axhline(1 / len(shares), color="0.4", linestyle="--")
    ranks.set(xlabel="members below the target", ylabel="share of points")
    ranks.set_title("rank histogram", **_TEXT)
    curve.plot([0, 1], [0, 1], color="0.4", linestyle="--")
    curve.plot(report.calibration["nominal"], report.calibration["empirical"], marker="o")
    curve.set(xlabel="nominal coverage", ylabel="observed coverage")
    curve.set_title("reliability", **_TEXT)


def _errors(report: Report, figure: Any) -> None:
    shown = list(report.per_sample.items())[:4]
    for axis, (name, values) in zip(figure.subplots(1, len(shown), squeeze=False)[0], shown, strict=True):
        axis.hist(values[np.isfinite(values)], bins=30)
        axis.set_xlabel(name, **_TEXT)
        axis.set_ylabel("samples")
        axis.xaxis.set_major_locator(MaxNLocator(4))


# kind: how to draw it, the attribute that it needs, its height in inches, and how to get that attribute
_KINDS: dict[str, tuple[Callable[[Report, Any], None], str, Callable[[Report], float], str]] = {
    "fields": (
        _fields,
        "fields",
        lambda r: 2.3 * len(r.fields["index"]),
        "whole fields: pass keep_worst=3 to FlowEvaluator",
    ),
    "parity": (_parity, "pairs", lambda r: 3.8, "the pairs: pass keep_pairs=True to AtomisticEvaluator"),
    "calibration": (
        _calibration,
        "calibration",
        lambda r: 3.0,
        "an ensemble metric, such as 'crps', among the metrics",
    ),
    "errors": (_errors, "per_sample", lambda r: 2.6, "a metric that has a value per sample"),
}


def report_figure(report: Report, kind: str | None, path: Path) -> Figure:
    if kind is not None and kind not in _KINDS:
        raise ValueError(f"unknown kind of plot {kind!r}; choose from {', '.join(_KINDS)}.")
    kinds = [name for name, entry in _KINDS.items() if getattr(report, entry[1]) and kind in (None, name)]
    if not kinds:
        raise ValueError(f"this plot needs {_KINDS[kind or 'errors'][3]}.")
    heights = [_KINDS[name][2](report) for name in kinds]
    figure = Figure((_WIDTH, sum(heights)), layout="constrained")
    for name, part in zip(
        kinds, figure.subfigures(len(kinds), squeeze=False, height_ratios=heights)[:, 0], strict=True
    ):
        _KINDS[name][0](report, part)
    if kinds == ["errors"] and kind is None:
        figure.suptitle(f"To see more, keep {_KINDS['parity' if report.counts else 'fields'][3]}.", **_TEXT)
    return _saved(figure, path)


def sweep_figure(sweep: Sweep, metric: str, path: Path) -> Figure:
    figure = Figure((6, 4), layout="constrained")
    axis = figure.subplots()
    for solver in dict.fromkeys(row["solver"] for row in sweep):
        points = sorted((row["model_calls"], row[metric]) for row in sweep if row["solver"] == solver)
        axis.loglog(*zip(*points, strict=True), marker="o", label=solver)
    calls = sorted({row["model_calls"] for row in sweep})
    axis.set_xticks(calls, list(map(str, calls)))
    axis.set_xticks([], minor=True)
    axis.set_xlabel("model calls per sample")
    axis.set_ylabel(metric, **_TEXT)
    axis.legend()
    return _saved(figure, path)


def _saved(figure: Figure, path: Path) -> Figure:
    if path is not None:
        figure.savefig(path, dpi=110)
    return figure
