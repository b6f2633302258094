"""Figures of rollouts and spectra. Each draws on a part of a report's figure."""

from typing import Any

import numpy as np

from .findings import Findings

_TEXT: dict[str, Any] = {"parse_math": False, "fontsize": 10}
_MOST_PANELS = 4
_MOST_FIELDS = 8  # lines in a panel
_SPECTRUM = "spectrum/target/"


def spectrum_fields(report: Findings) -> list[str]:
    return [name.removeprefix(_SPECTRUM) for name in report.calibration if name.startswith(_SPECTRUM)]


def _legend(axis: Any, lines: dict[str, Any]) -> None:
    for text in axis.legend(lines.values(), lines.keys(), fontsize=8).get_texts():
        text.set_parse_math(False)


def draw_leads(report: Findings, figure: Any) -> None:
    """Each metric against the lead, with a band of two standard errors, and a thin line for each field."""
    rows = list(report.breakdowns["lead"].values())
    leads = np.arange(1, len(rows) + 1)
    names = [name for name in report.metrics if name in rows[0]][:_MOST_PANELS]
    fields = list(report.breakdowns.get("field", ()))[:_MOST_FIELDS]

    def column(name: str) -> np.ndarray:
        return np.array([row[name] for row in rows], float)

    blown_up = leads[column("blown_up") > 0]
    for axis, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        values = column(name)
        reach = 2 * column(f"{name}/standard_error")
        axis.fill_between(leads, values - reach, values + reach, color="0.85", linewidth=0)
        lines = {"all, ± 2 std. errors": axis.plot(leads, values, ".-", color="black")[0]}
        for field in fields if fields and f"{fields[0]}/{name}" in rows[0] else ():
            lines[field] = axis.plot(leads, column(f"{field}/{name}"), linewidth=1)[0]
        if len(blown_up):
            lines["first blow-up"] = axis.axvline(blown_up[0], color="C3", linestyle="--")
        axis.set(xlabel="lead", xlim=(0.5, len(rows) + 0.5))
        axis.xaxis.get_major_locator().set_params(integer=True)
        axis.set_ylabel(name, **_TEXT)
        _legend(axis, lines)


def draw_spectra(report: Findings, figure: Any) -> None:
    """The mean, at wavenumber 0, is left out."""
    fields = spectrum_fields(report)[:_MOST_PANELS]
    for axis, field in zip(figure.subplots(1, len(fields), squeeze=False)[0], fields, strict=True):
        lines = {}
        for side, color in (("target", "black"), ("prediction", "C1")):
            power = np.array(report.calibration[f"spectrum/{side}/{field}"], float)[1:]
            lines[side] = axis.plot(np.arange(1, len(power) + 1), np.where(power > 0, power, np.nan), color=color)[0]
        if any(np.isfinite(line.get_ydata()).any() for line in lines.values()):
            axis.set(xscale="log", yscale="log")
        axis.set(xlabel="wavenumber", ylabel="power")
        axis.set_title(field, **_TEXT)
        _legend(axis, lines)


def draw_strip(report: Findings, figure: Any) -> None:
    """The worst sample over time, in its channel with the largest error. Of a volume, the middle slice is drawn."""
    kept = report.fields
    leads = kept["strip_leads"][0][np.isfinite(kept["strip_leads"][0])]
    extent = slice(len(leads)), *map(slice, kept["shape"][0])
    target, prediction = (kept[f"strip_{name}"][0][extent] for name in ("target", "prediction"))
    title = f"sample {kept['index'][0]}"
    if target.ndim > 2:
        channel = int(np.nansum(abs(prediction - target).swapaxes(0, 1).reshape(target.shape[1], -1), 1).argmax())
        names = list(report.breakdowns.get("field", ()))
        if target.shape[1] > 1:
            title += f", {names[channel]}" if len(names) == target.shape[1] else f", channel {channel}"
        target = target[:, channel]
        prediction = prediction[:, channel]
    while target.ndim > 3:
        target = target[:, target.shape[1] // 2]
        prediction = prediction[:, prediction.shape[1] // 2]
    figure.suptitle(title, **_TEXT)
    rows = {"target": target, "prediction": prediction, "error": prediction - target}
    if target.ndim == 2:
        _lines(figure, leads, rows)
    else:
        _images(figure, leads, rows)


def _lines(figure: Any, leads: np.ndarray, rows: dict[str, np.ndarray]) -> None:
    grid = figure.subplots(2, len(leads), squeeze=False, sharex=True, sharey="row")
    for at, (top, bottom) in enumerate(grid.T):
        top.plot(rows["target"][at], color="black", label="target")
        top.plot(rows["prediction"][at], color="C1", label="prediction")
        top.set_title(f"lead {leads[at]:.0f}", **_TEXT)
        bottom.plot(rows["error"][at], color="C3")
    grid[0, 0].legend(fontsize=8)
    grid[1, 0].set_ylabel("error")


def _images(figure: Any, leads: np.ndarray, rows: dict[str, np.ndarray]) -> None:
    """The target sets the colours of the prediction too, so that a prediction which grows does not hide it."""
    finite = np.ma.masked_invalid(rows["target"]).compressed()
    shared = {"vmin": finite.min(), "vmax": finite.max()} if finite.size else {}
    reach = np.ma.masked_invalid(abs(rows["error"])).filled(0).max() or 1
    for axes, (name, values) in zip(figure.subplots(3, len(leads), squeeze=False), rows.items(), strict=True):
        style = {"cmap": "RdBu_r", "vmin": -reach, "vmax": reach} if name == "error" else shared
        for axis, lead, value in zip(axes, leads, values, strict=True):
            image = axis.imshow(value, **style)
            axis.set(xticks=[], yticks=[], title=f"lead {lead:.0f}" * (name == "target"))
        axes[0].set_ylabel(name)
        figure.colorbar(image, cax=axes[-1].inset_axes((1.05, 0, 0.06, 1)))
