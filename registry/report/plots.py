"""Plots as SVG, drawn once for both MLflow and the report."""

import io
import math
import threading
import warnings
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ...learning.method.outcome import Curves, ForestPlot, Line, Plot

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_ROWS = 40  # of a forest plot
_MOST_IN_LEGEND = 12
_LONGEST_LABEL = 44
_GREY = "#8a94a0"
# Okabe and Ito's palette, which readers with colour blindness can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#222222")
_DASHES = ("-", "--", ":", "-.")
_STYLE: Any = {
    "text.parse_math": False,  # a level named "$5 to $10" is no formula
    "text.usetex": False,
    "svg.fonttype": "none",  # the browser sets the text, in any script
    "svg.hashsalt": "cosilo",
    "font.size": 9,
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
    svg(Curves("Title", "x", "y", [Line("line", [0, 1], [0, 1])]))


def svg(plot: Plot) -> str:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with _drawing, rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        # Margins are set by hand, in inches: a layout engine would draw everything twice.
        width, height, left = 3.15, 2.9, 0.7  # three to a row
        if isinstance(plot, ForestPlot):
            plot = _largest(plot)
            left = 0.3 + 0.08 * max((len(_label(label)) for label in plot.labels), default=0)
            width, height = max(4.6, left + 3.4), max(1.8, 1.1 + 0.22 * len(plot.labels))
        elif len(plot.lines) > 2 or plot.steps or len(max(plot.title, plot.x_label, key=len)) > 32:
            width, height = 6.35, 3.6
        figure = Figure(figsize=(width, height))
        box = (left / width, 0.55 / height, 1 - (left + 0.2) / width, 1 - 0.95 / height)
        axes = figure.add_axes(box)
        if isinstance(plot, ForestPlot):
            _forest(axes, plot)
        else:
            _curves(axes, plot)
        figure.text(0.1 / width, 1 - 0.22 / height, _label(plot.title, 56), weight="bold")
        axes.set_xlabel(_label(plot.x_label, 56))
        # Fixed places spare matplotlib from measuring every tick label.
        axes.xaxis.set_label_coords(0.5, -0.3 / (height - 0.95))
        axes.yaxis.set_label_coords(-0.53 / (width - left - 0.2), 0.5)
        axes.set_title("", y=1)
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Type")))
    return text.getvalue()


def _label(text: str, longest: int = _LONGEST_LABEL) -> str:
    """One line without control characters, which XML cannot hold."""
    shown = "".join(c if c.isprintable() else " " for c in text)
    half = longest // 2
    return shown if len(shown) <= longest else f"{shown[:half]}…{shown[1 - half :]}"


def _curves(axes: "Axes", plot: Curves) -> None:
    from matplotlib.ticker import MaxNLocator

    axes.grid()
    if plot.diagonal:
        ends = [value for line in plot.lines for value in (*line.x, *line.y)]
        span = [min(ends, default=0), max(ends, default=1)]
        axes.plot(span, span, color=_GREY, linewidth=0.8, linestyle="--")
    drawn = []
    for i, line in enumerate(plot.lines):
        turn, place = divmod(i, len(_COLOURS))
        drawn += axes.plot(
            line.x,
            line.y,
            color=_COLOURS[place],
            linestyle=_DASHES[turn % len(_DASHES)],
            linewidth=1.6,
            drawstyle="steps-post" if plot.steps else "default",
            marker="o" if len(line.x) <= 12 and not plot.steps else "",
            markersize=3.5,
        )
        if line.low is not None and line.high is not None:
            low, high = np.array(line.low, float), np.array(line.high, float)
            step: Any = "post" if plot.steps else None
            axes.fill_between(line.x, low, high, step=step, color=_COLOURS[place], alpha=0.15, lw=0)
    for axis, values in ((axes.xaxis, "x"), (axes.yaxis, "y")):
        points = np.array([v for line in plot.lines for v in getattr(line, values)], float)
        whole = bool((points == points.round()).all()) and values == "x" and not plot.diagonal
        axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=whole))
    axes.set_ylabel(_label(plot.y_label, 36))
    if len(drawn) > 1:
        # Labels are given outright, since matplotlib hides those that begin with "_".
        labels = [_label(line.label, 30) for line in plot.lines[:_MOST_IN_LEGEND]]
        axes.legend(drawn[:_MOST_IN_LEGEND], labels, frameon=False, fontsize=8)


def _largest(plot: ForestPlot) -> ForestPlot:
    """The rows furthest from no effect, in their own order."""
    if len(plot.labels) <= MOST_ROWS:
        return plot
    with np.errstate(all="ignore"):
        sizes = np.abs(np.log(plot.values) if plot.ratio else plot.values)
    kept = np.sort(np.argsort(-sizes, kind="stable")[:MOST_ROWS])
    low, high = (ends and [ends[i] for i in kept] for ends in (plot.low, plot.high))
    title = f"{plot.title}: the {MOST_ROWS} largest of {len(plot.labels):,}"
    labels, values = [plot.labels[i] for i in kept], [plot.values[i] for i in kept]
    return replace(plot, title=title, labels=labels, values=values, low=low, high=high)


def _forest(axes: "Axes", plot: ForestPlot) -> None:
    from matplotlib.ticker import MaxNLocator

    def placed(values: list[float]) -> Any:
        """Ratios are drawn by their logarithm: a log axis would write its ticks as formulas."""
        with np.errstate(all="ignore"):
            return np.log10(np.array(values, float)) if plot.ratio else np.array(values, float)

    rows = np.arange(len(plot.labels))
    axes.grid(axis="x")
    axes.axvline(0, color=_GREY, linewidth=0.8)
    if plot.low is not None and plot.high is not None:
        axes.hlines(rows, placed(plot.low), placed(plot.high), color=_COLOURS[0], linewidth=1.4)
    axes.plot(placed(plot.values), rows, "o", color=_COLOURS[0], markersize=4.5)
    axes.set(yticks=[], ylim=(max(len(rows), 1) - 0.4, -0.6))
    axes.spines.left.set_visible(False)
    beside = axes.get_yaxis_transform()
    for row, label in enumerate(plot.labels):  # plain text costs a fraction of a tick
        axes.text(-0.02, row, _label(label), transform=beside, ha="right", va="center")
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    if plot.ratio:
        ticks = _ratio_ticks(*axes.get_xlim())
        axes.set_xticks(np.log10(ticks), [f"{tick:g}" for tick in ticks])


def _ratio_ticks(low: float, high: float) -> list[float]:
    """Round ratios, 1 among them, whose logarithms lie between these."""
    from matplotlib.ticker import MaxNLocator

    low, high = max(low, -300), min(high, 300)
    if high - low < 0.7:
        ticks = list(MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(10**low, 10**high))
    else:
        stride = math.ceil((high - low) / 5)
        powers = range(math.floor(low / stride) * stride, math.ceil(high) + 1, stride)
        factors = (1, 2, 5) if high - low < 2.4 else (1,)
        ticks = [factor * 10.0**power for power in powers for factor in factors]
    return [float(tick) for tick in ticks if 10**low <= tick <= 10**high]
