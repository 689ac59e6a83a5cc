"""Plots as inline SVG. Names never enter them: the page's tables are their legend."""

import io
from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from xbench.compare.report.series import MOST_POINTS, Curve, Values

# Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_DASHES = (("-", "solid"), ("--", "dashed"), (":", "dotted"))  # matplotlib's name and CSS's
_GREY = "#6b7280"
_FEW_POINTS = 30


def line_style(index: int) -> tuple[str, str, str]:
    """A series' colour, and its dashes for matplotlib and for CSS."""
    return _COLOURS[index % len(_COLOURS)], *_DASHES[index // len(_COLOURS) % len(_DASHES)]


def plot_curves(curves: Sequence[Curve | None]) -> str:
    figure, axes = _figure("epoch")
    for index, curve in enumerate(curves):
        if curve is not None:
            colour, dashes, _ = line_style(index)
            axes.fill_between(curve.epochs, curve.low, curve.high, color=colour, alpha=0.2, linewidth=0)
            marker = "." if len(curve.epochs) <= _FEW_POINTS else ""
            axes.plot(curve.epochs, curve.mean, color=colour, linestyle=dashes, linewidth=1.2, marker=marker)
    return _svg(figure)


def plot_drift(steps: ArrayLike, gaps: ArrayLike, allowed: ArrayLike, first_step: int | None, index: int) -> str:
    figure, axes = _figure("step")
    x = _span_maxima(steps)
    axes.plot(x, _span_maxima(allowed), color=_GREY, linestyle="--", linewidth=1, label="what rounding explains")
    axes.plot(x, _span_maxima(gaps), color=line_style(index)[0], linewidth=1.2, label="gap between the losses")
    if first_step is not None:
        axes.axvline(first_step, color=_GREY, linewidth=0.8, label=f"they part at step {first_step:,}")
    axes.set_yscale("symlog", linthresh=1e-7, linscale=0.5)  # a gap can be exactly 0
    axes.set_ylim(bottom=0)
    axes.legend(frameon=False, fontsize=8)
    return _svg(figure)


def _span_maxima(values: ArrayLike) -> Values:
    """The largest in each short span, so that thinning a long run hides no spike."""
    array = np.array(values, dtype=float)
    array[np.isinf(array)] = np.nan
    return np.fmax.reduceat(array, np.arange(0, len(array), -(-len(array) // MOST_POINTS)))


def _figure(x_label: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(4.2, 2.6), layout="constrained")
    axes = figure.subplots()
    axes.set_xlabel(x_label, color=_GREY, fontsize=9)
    axes.tick_params(colors=_GREY, labelsize=9, length=0)
    axes.grid(color="#e5e7eb", linewidth=0.8)
    axes.set_axisbelow(True)
    axes.spines[:].set_visible(False)
    return figure, axes


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    with matplotlib.rc_context({"svg.hashsalt": "xbench"}):  # the same runs give the same page
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]
