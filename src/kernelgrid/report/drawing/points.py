"""Charts with two numeric axes and a colour per provider."""

import math
from dataclasses import replace
from itertools import cycle, pairwise

import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kernelgrid.report.chart import Looks
from kernelgrid.report.drawing import canvas
from kernelgrid.report.drawing.canvas import HEIGHT_PT, INK, LINE_PT, MUTED, SHADE, WIDTH_PT, Key, Scale

_DASHES = ("--", ":", "-.", (0, (6, 1, 1, 1, 1, 1)))
_MOST_VECTOR_POINTS = 500  # beyond this a bitmap is the smaller file
_MOST_TICK_LETTERS = 6  # four such labels fill the axis of a sweep's panel


def scatter(
    data: pd.DataFrame,
    *,
    looks: Looks,
    x_label: str,
    y_label: str,
    x_format: str = "",
    y_format: str = "",
    linear: bool = False,
    parity: bool = False,
    diagonal: bool = False,
    slope: float | None = None,
    ceilings: dict[str, float] | None = None,
) -> Figure:
    """Optional guides: `parity` at y = 1, the `diagonal`, flat `ceilings`, and a roofline's `slope`."""
    ceilings = ceilings or {}
    xs, ys = [data["x"].min(), data["x"].max()], [data["y"].min(), data["y"].max(), *ceilings.values()]
    if parity:
        ys += [0.95, 1.05]
    if diagonal:
        xs += [ys[0]]
    if slope:
        xs += [xs[0] / 2, xs[1] * 2, *(ceiling / slope * 3 for ceiling in ceilings.values())]
        ys += [min(max(xs) * slope, max(ceilings.values(), default=math.inf))]
    x = canvas.log_scale(xs, x_format, most=5 if x_format == "size" else 6)
    y = canvas.linear_scale(0, max(ys) * 1.06) if linear else canvas.log_scale(ys, y_format, most=7)

    keys = [Key(name, *look) for name, look in looks.items()]
    keys += [Key(f"copy, {slope * 1e3:,.0f} GB/s", INK, dashes="-")] if slope else []
    keys += [Key(name, INK, dashes=dashes) for name, dashes in zip(ceilings, cycle(_DASHES))]
    figure = canvas.new_figure(WIDTH_PT, HEIGHT_PT + LINE_PT * max(0, canvas.legend_rows(keys) - 3))
    left, top = 24 + canvas.widest_pt(y.labels), 9 + LINE_PT * canvas.legend_rows(keys)
    axes = canvas.add_axes(figure, left, 36, 18, top)
    _points(axes, data, looks)
    for ceiling, dashes in zip(ceilings.values(), cycle(_DASHES)):
        axes.plot([ceiling / slope if slope else x.low, x.high], [ceiling] * 2, color=INK, lw=1, ls=dashes)
    if slope:
        ridge = max(ceilings.values(), default=x.high * slope) / slope
        axes.plot([x.low, ridge], [x.low * slope, ridge * slope], color=INK, lw=1)
    if parity:
        axes.axhspan(y.low, 1, color=SHADE, lw=0, zorder=0)
        axes.axhline(1, color=MUTED, lw=1)
    if diagonal:
        axes.fill([x.low, y.high, x.low], [x.low, y.high, y.high], color=SHADE, lw=0, zorder=0)
        axes.plot([x.low, x.high], [x.low, x.high], color=MUTED, lw=1)
    canvas.set_scales(axes, x, y)
    _frame(figure, keys, x_label, y_label, left, top)
    return figure


def _points(axes: Axes, data: pd.DataFrame, looks: Looks) -> None:
    crowded = len(data) > _MOST_VECTOR_POINTS
    axes.set(xticks=[], yticks=[])
    # Providers often coincide: eager's square, which hides any marker, goes below, and the kernel on top.
    for name in sorted(reversed(looks), key=lambda name: name != "eager"):
        colour, marker = looks[name]
        rows = data[data["provider"] == name]
        if "low" in rows:
            axes.vlines(rows["x"], rows["low"], rows["high"], color=colour, lw=1, rasterized=crowded)
        area = (8 if crowded else 30) * (0.7 if name == "kernel" and len(looks) > 1 else 1)
        look = {"color": colour, "marker": marker, "s": area, "linewidth": 0, "alpha": 0.85, "zorder": 3}
        sns.scatterplot(x=rows["x"].to_numpy(), y=rows["y"].to_numpy(), ax=axes, rasterized=crowded, **look)


def _frame(figure: Figure, keys: list[Key], x_label: str, y_label: str, left: float, top: float) -> None:
    canvas.add_legend(figure, keys)
    canvas.write(
        figure, (left + WIDTH_PT - 18) / 2, 9, canvas.fit(x_label, WIDTH_PT - left - 18), ha="center"
    )
    canvas.write(figure, 8, (figure.get_figheight() * 72 - top + 36) / 2, y_label, ha="center", rotation=90)


def sweep(data: pd.DataFrame, *, looks: Looks, panels: list[str], x_label: str) -> Figure:
    keys = [Key(name, *look) for name, look in looks.items()]
    # A panel's title has little room, so what all have in common goes on a line of its own.
    shared = [word for word in panels[0].split()[1:] if all(word in panel.split() for panel in panels)]
    columns = min(2, len(panels))
    rows, panel_pt = math.ceil(len(panels) / columns), 140 if columns > 1 else 210
    top, width = 6 + LINE_PT * (canvas.legend_rows(keys) + 1), (WIDTH_PT - 16) / columns
    figure = canvas.new_figure(WIDTH_PT, top + rows * panel_pt + 16)
    note = canvas.fit(" ".join(shared), WIDTH_PT - 16, 8)
    canvas.write(figure, 8, figure.get_figheight() * 72 - top + 8, note, color=MUTED, size=8)
    for index, panel in enumerate(panels):
        row, column = divmod(index, columns)
        points = data[data["panel"] == panel]
        y = canvas.log_scale(points["time_us"], most=5)
        left, above = 16 + column * width, top + row * panel_pt
        inset, below = 10 + canvas.widest_pt(y.labels), 16 + (rows - 1 - row) * panel_pt
        axes = canvas.add_axes(figure, left + inset, below + 20, WIDTH_PT - left - width + 12, above + 16)
        axes.set(xticks=[], yticks=[])
        for name, (colour, marker) in reversed(looks.items()):
            line = points[points["provider"] == name]
            if len(line):
                axes.vlines(line["x"], line["time_low_us"], line["time_high_us"], color=colour, lw=1)
                look = {"color": colour, "marker": marker, "markersize": 5, "markeredgewidth": 0.3, "lw": 1.3}
                sns.lineplot(line, x="x", y="time_us", estimator=None, errorbar=None, ax=axes, **look)
        canvas.set_scales(axes, _option_scale(points["x"]), y)
        title = canvas.fit(" ".join(word for word in panel.split() if word not in shared), width - 16, 8)
        canvas.write(figure, left + width - 12, below + panel_pt - 9, title, ha="right", size=8)
    _frame(figure, keys, x_label, "Device time (µs)", 40, top)
    return figure


def _option_scale(values: pd.Series) -> Scale:
    low, high = values.min(), values.max()
    if low > 0 and high / low >= 8:
        scale = canvas.log_scale(values, most=4)
    else:
        scale = canvas.linear_scale(low - (high - low) * 0.06, high + (high - low) * 0.06, most=4)
    # The measured values themselves, such as 4096, where their labels have room.
    ticks = sorted(map(float, set(values)))
    places = list(map(math.log, ticks)) if scale.log else ticks
    labels = [f"{tick:g}" for tick in ticks]
    apart = all(right - left > 0.27 * (places[-1] - places[0]) for left, right in pairwise(places))
    if apart and max(map(len, labels)) <= _MOST_TICK_LETTERS:
        return replace(scale, ticks=ticks, labels=labels)
    return scale
