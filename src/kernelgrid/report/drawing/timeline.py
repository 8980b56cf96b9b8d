"""Times over the saved runs."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from kernelgrid.report.chart import Looks
from kernelgrid.report.drawing import canvas
from kernelgrid.report.drawing.canvas import LINE_PT, WIDTH_PT, Key, Scale

_HEIGHT_PT = 170
_NAME_PT = 74  # of a run on the axis


def timeline(data: pd.DataFrame, *, looks: Looks, runs: list[str], y_label: str, relative: bool) -> Figure:
    """A line for each `gpu` through `place` and `y`, with a rule before each point that is a `step`."""
    keys = [Key(name, *look) for name, look in looks.items()]
    low, high = data["y"].min() / 1.04, data["y"].max() * 1.04
    y = canvas.linear_scale(low, high) if high / low < 3 else canvas.log_scale([low, high])
    if relative:
        y = Scale(y.low, y.high, y.ticks, [f"{tick:g}×" for tick in y.ticks], y.log)
    ticks = sorted({round(place) for place in np.linspace(1, len(runs), 4)})
    margin = 0.3 + 0.02 * len(runs)
    names = [canvas.fit(runs[tick - 1], _NAME_PT) for tick in ticks]
    x = Scale(1 - margin, len(runs) + margin, list(map(float, ticks)), names, log=False)

    top = 9 + LINE_PT * canvas.legend_rows(keys)
    figure = canvas.new_figure(WIDTH_PT, _HEIGHT_PT + top)
    axes = canvas.add_axes(figure, 24 + canvas.widest_pt(y.labels), 22, _NAME_PT / 2 - 4, top)
    for name, (colour, marker) in looks.items():
        line = data[data["gpu"] == name]
        size = 2.5 if len(line) > 30 else 4.5
        axes.plot(line["place"], line["y"], color=colour, marker=marker, markersize=size, lw=0.9)
        for place in line.loc[line["step"], "place"]:
            axes.axvline(place - 0.5, color=colour, lw=1, ls="--")
    canvas.set_scales(axes, x, y)
    axes.xaxis.grid(False)
    axes.tick_params(bottom=True, length=3)
    canvas.add_legend(figure, keys)
    canvas.write(figure, 8, (_HEIGHT_PT + 22) / 2, y_label, ha="center", rotation=90)
    return figure
