"""Plots as SVG, drawn once for both MLflow and the report.

Margins are set by hand, in inches: a layout engine would draw everything twice.
"""

import io
import math
import threading
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np

from ...core.results import Cell
from ...learning.method.outcome import Curves, Line
from .estimates import Estimates
from .figures import Chart
from .notation import is_number, shown

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_IN_LEGEND = 12
_LINE, _LETTER = 0.2, 0.08  # inches
_FARTHEST = 1.5  # powers of ten past the furthest ratio, where an interval ends in an arrow
_BALANCED = 0.1  # the usual limit of a standardised difference
_GREY = "#8a94a0"
# Okabe and Ito's palette, which readers with colour blindness can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#222222")
_DASHES = ("-", "--", "-.", ":")  # for print without colour
_STYLE: Any = {
    "text.parse_math": False,  # a level named "$5 to $10" is no formula
    "text.usetex": False,
    "svg.fonttype": "none",  # the browser sets the text, in any script
    "svg.hashsalt": "cosilo",
    "font.size": 9.5,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _GREY,
    "axes.formatter.useoffset": False,
    "axes.formatter.use_mathtext": False,
    "axes.formatter.limits": (-4, 7),
    "axes.axisbelow": True,
    "grid.color": "#e8ebef",
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "xtick.major.pad": 5,
    "ytick.major.pad": 5,
}
_drawing = threading.Lock()  # matplotlib's settings are global


def warm_up() -> None:
    svg(Chart(Curves("Title", "x", "y", [Line("line", [0, 1], [0, 1])])))


def svg(content: Chart | Estimates, narrow: bool = False) -> str:
    """A `narrow` forest plot has each interval under its label, and fits a phone."""
    from matplotlib import rc_context

    with _drawing, rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure = _chart(content) if isinstance(content, Chart) else _forest(content, narrow)
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Type")))
    return text.getvalue()


def _label(text: str, longest: int = 44) -> str:
    """One line without control characters, which XML cannot hold."""
    line = "".join(c if c.isprintable() else " " for c in text)
    half = longest // 2
    return line if len(line) <= longest else f"{line[:half]}…{line[1 - half :]}"


def _frame(
    across: tuple[float, float, float], up: tuple[float, float, float], x_label: str
) -> tuple["Figure", "Axes"]:
    """From the margin before the axes, their length, and the margin after them."""
    from matplotlib.figure import Figure

    width, height = sum(across), sum(up)
    figure = Figure(figsize=(width, height))
    axes = figure.add_axes((across[0] / width, up[0] / height, across[1] / width, up[1] / height))
    axes.set_xlabel(_label(x_label))
    # Fixed places spare matplotlib from measuring every tick label.
    axes.xaxis.set_label_coords(0.5, -0.28 / up[1])
    axes.yaxis.set_label_coords(-0.53 / across[1], 0.5)
    axes.set_title("", y=1)
    return figure, axes


def _placed(values: Any, ratio: bool) -> Any:
    """Ratios are drawn by their logarithm: a log axis would write its ticks as formulas."""
    with np.errstate(all="ignore"):
        values = np.array(values, float)
        return np.clip(np.log10(values), -300, 300) if ratio else values


def ratio_ticks(low: float, high: float) -> list[float]:
    """Round ratios whose logarithms lie between these, with 1 and one on each side of it."""
    from matplotlib.ticker import MaxNLocator

    span = max(high, 0) - min(low, 0) or 0.2
    low, high = max(min(low, -span / 8), -300), min(max(high, span / 8), 300)
    if high - low < 0.6:
        ticks = list(MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(10**low, 10**high))
    else:
        stride = math.ceil((high - low) / 5)
        powers = range(math.floor(low / stride) * stride, math.ceil(high) + stride, stride)
        factors = (1, 2, 5) if high - low < 2 else (1,)
        ticks = [factor * 10.0**power for power in powers if power < 308 for factor in factors]
    ticks = [float(f"{tick:.12g}") for tick in ticks if tick > 0]
    beside = max((t for t in ticks if t < 1), default=0.5), min(t for t in ticks if t > 1)
    return sorted({1.0, *beside, *(tick for tick in ticks if 10**low <= tick <= 10**high)})


def _ratio_axis(axis: Any, low: float, high: float) -> tuple[float, float]:
    """Sets the ticks, and gives limits that hold them."""
    ticks = ratio_ticks(low, high)
    axis.set_ticks(np.log10(ticks), [f"{tick:.12g}" for tick in ticks])
    return min(low, math.log10(ticks[0])), max(high, math.log10(ticks[-1]))


def _lines(axes: "Axes", plot: Curves) -> list[Any]:
    drawn = []
    for i, line in enumerate(plot.lines):
        colour = _COLOURS[i % len(_COLOURS)]
        drawn += axes.plot(
            line.x,
            _placed(line.y, plot.ratio),
            color=colour,
            linestyle=_DASHES[i % len(_DASHES)],
            linewidth=1.6,
            drawstyle="steps-post" if plot.steps else "default",
            marker="o" if all(len(each.x) <= 12 for each in plot.lines) and not plot.steps else "",
            markersize=3.5,
        )
        if line.low is not None and line.high is not None:
            low, high = _placed([line.low, line.high], plot.ratio)
            step: Any = "post" if plot.steps else None
            axes.fill_between(line.x, low, high, step=step, color=colour, alpha=0.15, lw=0)
    return drawn


def _chart(chart: Chart) -> "Figure":
    from matplotlib.ticker import MaxNLocator

    plot, height = chart.curves, 2.5
    labels = [_label(line.label, 40) for line in plot.lines[:_MOST_IN_LEGEND]]
    columns = max(1, min(len(labels), 44 // (6 + max(map(len, labels), default=0))))
    above = 0.15 + _LINE * math.ceil(len(labels) / columns) * (len(labels) > 1)
    named = len(chart.at_risk) > 1
    below = 0.55 + _LINE * (len(chart.at_risk) * (1 + named) + 1.2) * bool(chart.at_risk)
    figure, axes = _frame((0.72, 3.5, 0.28), (below, height, above), plot.x_label)
    axes.grid()
    if plot.diagonal:
        ends = [value for line in plot.lines for value in (*line.x, *line.y)]
        span = [min(ends, default=0), max(ends, default=1)]
        axes.plot(span, span, color=_GREY, linewidth=0.8, linestyle="--")
    drawn = _lines(axes, plot)
    xs = np.array([x for line in plot.lines for x in line.x], float)
    whole = bool((xs == xs.round()).all()) and not plot.diagonal
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=whole))
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    if plot.ratio:
        axes.axhline(0, color=_GREY, linewidth=0.8)
        axes.set_ylim(_ratio_axis(axes.yaxis, *axes.get_ylim()))
    elif chart.limits != (None, None):
        bottom, top = chart.limits
        axes.set_ylim(bottom, top and 1.02 * top)
    axes.set_ylabel(_label(plot.y_label, 36))
    if len(drawn) > 1:
        # Labels are given outright, since matplotlib hides those that begin with "_".
        place: Any = {"loc": "lower left", "bbox_to_anchor": (0, 1), "borderaxespad": 0}
        axes.legend(drawn[: len(labels)], labels, ncols=columns, frameon=False, fontsize=9, **place)
    if chart.at_risk:
        _numbers_at_risk(axes, chart.at_risk, height)
    return figure


def _numbers_at_risk(axes: "Axes", at_risk: dict[str, dict[float, Cell]], height: float) -> None:
    times, end = list(next(iter(at_risk.values()))), axes.get_xlim()[1]
    rounds = (tick for tick in axes.get_xticks() if 0 < tick < end)
    ticks = [*times, *(t for t in rounds if min(abs(t - time) for time in times) > end / 8)]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_xlim(0, end)
    rows = iter(-(0.72 + _LINE * np.arange(2 * len(at_risk) + 1)) / height)
    axes.text(-0.18, next(rows), "Number at risk", transform=axes.transAxes, weight="bold")
    under = axes.get_xaxis_transform()
    for i, (group, numbers) in enumerate(at_risk.items()):
        colour = _COLOURS[i % len(_COLOURS)]
        if len(at_risk) > 1:
            axes.text(-0.18, next(rows), _label(group), transform=axes.transAxes, color=colour)
        y = next(rows)
        for time, rows_at_risk in numbers.items():
            text = shown(rows_at_risk) if is_number(rows_at_risk) else "\N{EN DASH}"
            size = min(9, 52 / len(text))
            axes.text(time, y, text, transform=under, ha="center", fontsize=size)


def _intervals(axes: "Axes", found: Estimates, ys: Any, references: bool) -> None:
    from matplotlib.ticker import MaxNLocator

    numbers = [
        [v if is_number(v) else np.nan for v in (*r.values, None, None, None)[:3]]
        for r in found.rows
    ]
    value, low, high = every = _placed(numbers, found.ratio).reshape(-1, 3).T
    before = np.array([row.before if is_number(row.before) else np.nan for row in found.rows])
    if np.isfinite(before).any():
        axes.plot(before, ys, "o", color=_COLOURS[1], mfc="white", markersize=5)
        for limit in (-_BALANCED, _BALANCED):
            axes.axvline(limit, color=_GREY, linewidth=0.8, linestyle=":")
        every = np.append(every, [*before, -_BALANCED, _BALANCED])
    first, last = np.nanmin(np.append(every, 0)), np.nanmax(np.append(every, 0))
    if found.ratio:
        first = max(first, np.nanmin(np.append(value, 0)) - _FARTHEST)
        last = min(last, np.nanmax(np.append(value, 0)) + _FARTHEST)
    axes.hlines(ys, np.maximum(low, first), np.minimum(high, last), color=_COLOURS[0], lw=1.4)
    is_reference = np.array([len(row.values) == 1 for row in found.rows], bool)
    for xs, chosen, marker, fill in (
        (value, ~is_reference, "s", _COLOURS[0]),
        (value, is_reference & references, "s", "white"),
        (ys * 0 + first, low < first, "<", _COLOURS[0]),
        (ys * 0 + last, high > last, ">", _COLOURS[0]),
    ):
        if chosen.any():
            axes.plot(xs[chosen], ys[chosen], marker, color=_COLOURS[0], mfc=fill, markersize=5)
    if found.ratio:
        first, last = _ratio_axis(axes.xaxis, first, last)
    else:
        axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    margin = (last - first) / 25 or 1
    axes.set_xlim(first - margin, last + margin)


def _forest(found: Estimates, narrow: bool) -> "Figure":
    labels = [_label(row.label, 24 if narrow else 36) for row in found.rows]
    label, text, p = found.header if any(row.p for row in found.rows) else (*found.header[:2], "")
    right = 0.2 + _LETTER * max(map(len, (text, *(row.text for row in found.rows))))
    left = 0.4 + _LETTER * max(map(len, (label, *labels)))
    p_width = (0.2 + _LETTER * len(p)) * bool(p)
    across = (0.25, 3.3, 0.25) if narrow else (left, 2.7, right + p_width)
    heights = np.array([1 + 0.7 * (narrow and len(row.values) > 1) for row in found.rows])
    tops, lines = np.cumsum(heights) - heights, max(heights.sum(), 1)
    axis = found.measure + " (log scale)" * found.ratio
    figure, axes = _frame(across, (0.55, 0.23 * (lines + 0.2), 0.1 + 0.22 * bool(text)), axis)
    axes.set(yticks=[], ylim=(lines - 0.4, -0.6))
    axes.spines.left.set_visible(False)
    axes.axvline(0, color=_GREY, linewidth=0.8)
    _intervals(axes, found, tops + heights - 1, references=not narrow)

    def write(inches: float, y: float, words: str, side: str = "left", **style: Any) -> None:
        if words:  # plain text costs a fraction of a tick
            x, beside = (inches - across[0]) / across[1], axes.get_yaxis_transform()
            style |= {"bbox": {"color": "white", "pad": 0.5}} if narrow else {}
            figure.text(x, y, words, transform=beside, ha=side, va="center", **style)

    end = sum(across) - 0.05
    write(0.05, -1.2, label, weight="bold")
    write(end - p_width * (not narrow), -1.2, text, "right", weight="bold")
    write(end, -1.2, p * (not narrow), "right", weight="bold")
    for y, name, row in zip(tops, labels, found.rows, strict=True):
        write(0.05 + 0.15 * row.indented, y, name)
        if narrow:
            write(end, y, row.text or f"P {row.p}" * bool(row.p), "right")
        else:
            write(end - p_width, y, row.text, "right")
            write(end, y, row.p, "right")
    return figure
