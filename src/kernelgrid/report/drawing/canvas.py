"""Layout by arithmetic, in points. Matplotlib's layout engines draw each figure three times."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.textpath import text_to_path
from matplotlib.ticker import MaxNLocator

from kernelgrid.report import formats

WIDTH_PT = 330  # legible when a phone shows it at 350 pixels
HEIGHT_PT = 250
FONT_PT = 9
LINE_PT = 13
INK, MUTED, BAD, SHADE = "#1c242c", "#55616d", "#b3261e", "#fbeeea"


@dataclass(frozen=True)
class Key:
    """An entry of a legend."""

    label: str
    colour: str
    marker: str = ""
    dashes: Any = "none"


@cache
def _letter_pt(letter: str) -> float:
    if not letter.isascii():
        return 1.0  # DejaVu may lack it, and no fallback is wider than its height
    font = FontProperties(family="DejaVu Sans", size=100)
    bare, filled = (
        text_to_path.get_text_width_height_descent(text, font, False)[0] for text in ("||", f"|{letter}|")
    )
    return (filled - bare) / 100


def widest_pt(texts: Iterable[str], size_pt: float = FONT_PT) -> float:
    return size_pt * max((sum(map(_letter_pt, text)) for text in texts), default=0)


def fit(text: str, width_pt: float, size_pt: float = FONT_PT) -> str:
    limit = min(len(text), int(width_pt / size_pt * 4))
    while limit > 3 and widest_pt([formats.shorten(text, limit)], size_pt) > width_pt:
        limit -= 1
    return formats.shorten(text, limit)


def new_figure(width_pt: float, height_pt: float) -> Figure:
    return Figure(figsize=(width_pt / 72, height_pt / 72))


def add_axes(figure: Figure, left: float, bottom: float, right: float, top: float) -> Axes:
    """Axes at these distances from the figure's edges."""
    width, height = figure.get_size_inches() * 72
    return figure.add_axes(
        (left / width, bottom / height, 1 - (left + right) / width, 1 - (bottom + top) / height)
    )


def write(figure: Figure, x_pt: float, y_pt: float, text: str, **style: Any) -> None:
    style.setdefault("va", "center")
    figure.text(x_pt / 72, y_pt / 72, text, transform=figure.dpi_scale_trans, **style)


def legend_rows(keys: list[Key]) -> int:
    return 1 + max((row for _, _, row in _flow(keys)), default=0)


def add_legend(figure: Figure, keys: list[Key], first_row: int = 0) -> None:
    """Above the axes, where it can hide no data."""
    for key, (label, x_pt, row) in zip(keys, _flow(keys), strict=True):
        y_pt = figure.get_figheight() * 72 - 9 - (first_row + row) * LINE_PT
        xs = [x_pt + 9] if key.marker else [x_pt, x_pt + 13]
        look = {
            "color": key.colour,
            "marker": key.marker,
            "linestyle": key.dashes,
            "markersize": 5,
            "lw": 1.1,
        }
        figure.add_artist(
            Line2D([x / 72 for x in xs], [y_pt / 72] * len(xs), transform=figure.dpi_scale_trans, **look)
        )
        write(figure, x_pt + 16, y_pt, label)


def _flow(keys: list[Key]) -> list[tuple[str, float, int]]:
    places, x_pt, row = [], 2.0, 0
    for key in keys:
        label = fit(key.label, WIDTH_PT / 2)
        width_pt = 16 + widest_pt([label])
        if x_pt + width_pt > WIDTH_PT - 2:
            x_pt, row = 2.0, row + 1
        places.append((label, x_pt, row))
        x_pt += width_pt + 6
    return places


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    ticks: list[float]
    labels: list[str]
    log: bool


def log_scale(values: Iterable[float], style: str = "", most: int = 6) -> Scale:
    """Limits around the values, and at most `most` round ticks."""
    logs = [math.log10(value) for value in values]
    margin = max(0.06 * (max(logs) - min(logs)), 0.05)
    low, high = 10 ** (min(logs) - margin), 10 ** (max(logs) + margin)
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    ladders = [[step * 10.0**power for power in powers for step in steps] for steps in _STEPS]
    ladders += [[10.0**power for power in powers if power % stride == 0] for stride in (2, 3, 6, 12, 24, 100)]
    ladders = [[tick for tick in ladder if low <= tick <= high] for ladder in ladders]
    ticks = next((ladder for ladder in ladders if len(ladder) <= most), [])
    if len(ticks) < 3 and high / low < 4:
        ticks = linear_scale(low, high, most).ticks
    return Scale(low, high, ticks, [_tick(tick, style) for tick in ticks], log=True)


_STEPS = ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,))


def linear_scale(low: float, high: float, most: int = 6) -> Scale:
    ticks = MaxNLocator(most - 1, steps=[1, 2, 5, 10]).tick_values(low, high)
    inside = [float(tick) for tick in ticks if low <= tick <= high]
    return Scale(low, high, inside, [_tick(tick, "") for tick in inside], log=False)


def _tick(value: float, style: str) -> str:
    if style == "size":
        return formats.size(value)
    if value and (style == "power" or not 1e-3 <= abs(value) < 1e6):
        mantissa, exponent = f"{value:e}".split("e")
        return f"{float(mantissa):g}e{int(exponent)}"
    return f"{value:,g}" + ("×" if style == "ratio" else "")


def set_scales(axes: Axes, x: Scale, y: Scale) -> None:
    """Call after seaborn has drawn: it lays out every tick that it finds, at each call."""
    axes.set_xscale("log" if x.log else "linear")
    axes.set_yscale("log" if y.log else "linear")
    for axis, scale in ((axes.xaxis, x), (axes.yaxis, y)):
        axis.set_ticks(scale.ticks, scale.labels)
        axis.set_ticks([], minor=True)
        # A label that is placed by hand spares matplotlib from measuring every tick to find room for it.
        axis.set_label_coords(0, 0)
    axes.set(xlim=(x.low, x.high), ylim=(y.low, y.high), xlabel="", ylabel="")
