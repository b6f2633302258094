"""Figures of a report. They are made without pyplot, so they need no display and change no global state."""

from collections import Counter
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from .field_plots import draw_leads, draw_spectra, draw_strip, spectrum_fields
from .findings import Findings
from .tables import Destination
from .units import shown_unit

try:
    from matplotlib.colors import LogNorm, to_rgba_array
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.ticker import MaxNLocator
except ImportError as error:
    raise ImportError("plots need matplotlib: pip install matplotlib") from error

_WIDTH = 12.0
_MOST_POINTS = 100_000  # in a scatter plot
_OTHERS = "C7"  # grey
_GROUP_COLOURS = [f"C{number}" for number in range(10) if f"C{number}" != _OTHERS]
_TEXT: dict[str, Any] = {"parse_math": False, "fontsize": 10}  # a dollar sign in a user's name is not TeX


def _worst_channel(report: Findings, row: int) -> tuple[dict[str, np.ndarray], str]:
    """A kept sample's fields in the channel with the largest error, and a title."""
    kept, shape = report.fields, report.fields["shape"][row]
    names: list[str] = ["target", "prediction", "spread"]
    values = {name: kept[name][row][tuple(map(slice, shape))] for name in names if name in kept}
    values["error"], title = values["prediction"] - values["target"], f"sample {kept['index'][row]}"
    if len(shape) < 2:
        return values, title
    channel = int(np.nansum(values["error"].reshape(shape[0], -1) ** 2, 1).argmax())
    if len(named := list(report.breakdowns.get("field", ()))) == shape[0]:
        title += f", {named[channel]}"
    elif shape[0] > 1:
        title += f", channel {channel}"
    return {name: value[channel] for name, value in values.items()}, title


def _fields(report: Findings, figure: Any) -> None:
    """Of a volume, the middle slice is drawn."""
    kept = report.fields
    names, lines = ["target", "prediction", "error"] + ["spread"] * ("spread" in kept), kept["target"].ndim <= 3
    grid = figure.subplots(len(kept["index"]), 2 if lines else len(names), squeeze=False)
    for row, axes in enumerate(grid):
        values, title = _worst_channel(report, row)
        axes[0].set_ylabel(f"rel_l2 {kept['rel_l2'][row]:.3g}", **_TEXT)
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


def _colours(report: Findings) -> dict[str | None, str]:
    """A colour for each of the largest groups."""
    sizes = Counter(group for runs in report.pair_groups.values() for group, _ in runs if group is not None)
    largest = sorted(group for group, _ in sizes.most_common(len(_GROUP_COLOURS)))
    return dict(zip(largest, _GROUP_COLOURS, strict=False))


def _parity(report: Findings, figure: Any) -> None:
    """Points in the colours of their groups. Without groups, their density once they can't be told apart."""
    colours = _colours(report)
    grey = False
    axes = figure.subplots(1, len(report.pairs), squeeze=False)[0]
    for axis, (target, pair) in zip(axes, report.pairs.items(), strict=True):
        finite = np.isfinite(np.stack(pair)).all(0)
        unit = report.units.get(target, "")
        error_unit, factor = shown_unit(unit)
        # Errors are thousandths of the values, but a stress is read in GPa either way.
        unit, scale = (error_unit, factor) if error_unit == "GPa" else (unit, 1.0)
        prediction, label = (np.asarray(values[finite], float) * scale for values in pair)
        low, high = (min(label.min(), prediction.min()), max(label.max(), prediction.max())) if finite.any() else (0, 1)
        margin = 0.03 * (high - low) or 1
        span = low - margin, high + margin
        if colours and target in report.pair_groups:
            groups, counts = zip(*report.pair_groups[target], strict=True)
            grey |= not colours.keys() >= set(groups)
            shades = to_rgba_array([colours.get(group, _OTHERS) for group in groups]).repeat(counts, 0)[finite]
            drawn = _mixed(abs(prediction - label))
            axis.scatter(label[drawn], prediction[drawn], 8, shades[drawn], alpha=0.7, linewidths=0, rasterized=True)
        elif len(label) <= 2000:
            axis.scatter(label, prediction, s=8, alpha=0.6, linewidths=0)
        else:
            image = axis.hist2d(label, prediction, 150, range=(span, span), norm=LogNorm(), rasterized=True)[3]
            figure.colorbar(image, ax=axis, shrink=0.7, label="points")
        axis.plot(span, span, color="0.4", linewidth=0.6)
        axis.set(xlim=span, ylim=span, aspect="equal")
        axis.set_xlabel(f"reference ({unit})" if unit else "reference", **_TEXT)
        axis.set_ylabel(f"prediction ({unit})" if unit else "prediction", **_TEXT)
        axis.xaxis.set_major_locator(MaxNLocator(4))
        if finite.any():
            mae = abs(prediction - label).mean() / scale * factor
            axis.text(0.04, 0.96, f"MAE {mae:.4g} {error_unit}", transform=axis.transAxes, va="top", **_TEXT)
        lost = "" if finite.all() else f" ({(~finite).sum()} not finite)"
        axis.set_title(report.captions.get(target, target) + lost, **_TEXT)
    if colours:
        entries = colours | ({"others": _OTHERS} if grey else {})
        marks = [Line2D([], [], color=colour, marker="o", linestyle="") for colour in entries.values()]
        # Matplotlib reads a label's dollar signs and a leading underscore, so the text is set afterwards.
        legend = axes[-1].legend(
            marks, ["group"] * len(marks), loc="center left", bbox_to_anchor=(1, 0.5), frameon=False
        )
        for text, group in zip(legend.get_texts(), entries, strict=True):
            text.set(text=str(group)[:30], parse_math=False, fontsize=8)


def _mixed(errors: np.ndarray) -> np.ndarray:
    """The points to draw, shuffled so that no group hides another. Of very many: a sample, and the worst."""
    order = np.random.default_rng(0).permutation(len(errors))
    if len(errors) <= _MOST_POINTS:
        return order
    return np.concatenate([order[:_MOST_POINTS], errors.argpartition(-_MOST_POINTS // 10)[-_MOST_POINTS // 10 :]])


def _calibration(report: Findings, figure: Any) -> None:
    ranks, curve = figure.subplots(1, 2)
    shares = report.calibration["rank_histogram"]
    ranks.bar(range(len(shares)), shares)
    ranks.axhline(1 / len(shares), color="0.4", linestyle="--")
    ranks.set(xlabel="members below the target", ylabel="share of points")
    ranks.set_title("rank histogram", **_TEXT)
    # E members span only (E - 1) / (E + 1) of the distribution that they are drawn from.
    members = len(shares) - 1
    curve.plot([0, 1], [0, (members - 1) / (members + 1)], "--", color="0.4", label=f"{members} calibrated members")
    curve.legend(fontsize=8)
    curve.plot(report.calibration["nominal"], report.calibration["empirical"], marker="o")
    curve.set(xlabel="nominal coverage", ylabel="observed coverage")
    curve.set_title("reliability", **_TEXT)


def _errors(report: Findings, figure: Any) -> None:
    shown = list(report.per_sample.items())[:4]
    for axis, (name, values) in zip(figure.subplots(1, len(shown), squeeze=False)[0], shown, strict=True):
        axis.hist(values[np.isfinite(values)], bins=30)
        axis.set_xlabel(name, **_TEXT)
        axis.set_ylabel("samples")
        axis.yaxis.set_major_locator(MaxNLocator(5, integer=True))
        axis.xaxis.set_major_locator(MaxNLocator(4))


class _Kind(NamedTuple):
    draw: Callable[[Findings, Any], None]
    needs: Callable[[Findings], Any]  # true if the report holds what is drawn
    inches: float  # of height; for fields, per sample
    hint: str


_KINDS = {
    "leads": _Kind(draw_leads, lambda report: "lead" in report.breakdowns, 3.2, "a rollout, or a layout with time"),
    "strip": _Kind(draw_strip, lambda report: "strip_leads" in report.fields, 5.0, "a rollout with keep_worst=1"),
    "spectra": _Kind(draw_spectra, spectrum_fields, 3.0, "the spectra: pass spectra=True"),
    "fields": _Kind(_fields, attrgetter("fields"), 2.3, "whole fields: pass keep_worst=3 to FlowEvaluator"),
    "parity": _Kind(_parity, attrgetter("pairs"), 3.8, "the pairs: pass keep_pairs=True to AtomisticEvaluator"),
    "calibration": _Kind(
        _calibration,
        lambda report: "rank_histogram" in report.calibration,
        3.0,
        "an ensemble metric, such as 'crps', among the metrics",
    ),
    "errors": _Kind(_errors, attrgetter("per_sample"), 2.6, "a metric that has a value per sample"),
}


def report_figure(report: Findings, kind: str | None, path: Destination) -> Figure:
    if kind is not None and kind not in _KINDS:
        raise ValueError(f"unknown kind of plot {kind!r}; choose from {', '.join(_KINDS)}.")
    kinds = [name for name, entry in _KINDS.items() if entry.needs(report) and kind in (None, name)]
    if not kinds:
        raise ValueError(f"this plot needs {_KINDS[kind or 'errors'].hint}.")
    heights = [_KINDS[name].inches * (len(report.fields["index"]) if name == "fields" else 1) for name in kinds]
    figure = Figure((_WIDTH, sum(heights)), layout="constrained")
    for name, part in zip(
        kinds, figure.subfigures(len(kinds), squeeze=False, height_ratios=heights)[:, 0], strict=True
    ):
        _KINDS[name].draw(report, part)
    if kinds == ["errors"] and kind is None:
        figure.suptitle(f"To see more, keep {_KINDS['parity' if report.counts else 'fields'].hint}.", **_TEXT)
    return _saved(figure, path)


def sweep_figure(sweep: list[dict[str, Any]], metric: str, path: Destination) -> Figure:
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


def _saved(figure: Figure, path: Destination) -> Figure:
    if path is not None:
        figure.savefig(path, dpi=110)
    return figure
