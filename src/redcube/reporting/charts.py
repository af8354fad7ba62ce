"""Line and scatter charts, sized for narrow viewports.

They use neither pyplot nor global settings. All labels are fixed strings: user-supplied names go in
the surrounding HTML, which renders any writing system and does not parse `$` as mathtext. Series
differ in line style as well as color, and use the colorblind-safe Okabe-Ito palette.
"""

from collections.abc import Iterable, Mapping, Sequence
from io import BytesIO

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator
from numpy.typing import ArrayLike

from redcube.reporting.blocks import Chart, encode_png_uri

BLUE = "#0072b2"
ORANGE = "#d55e00"
GREEN = "#009e73"
TEXT_COLOR = "#1f2933"
GRAY = "#5c6773"
GRID_COLOR = "#e3e7eb"
LINE_STYLES = ((BLUE, "-"), (ORANGE, "--"), (GREEN, "-."), (GRAY, ":"))
FIGURE_SIZE_INCHES = (3.5, 2.7)
DOTS_PER_INCH = 200
FONT_SIZE = 9
# Left, bottom, width and height. Fixed, so that adjacent charts are aligned.
PLOT_AREA = (0.19, 0.16, 0.75, 0.68)
TICK_MULTIPLES = (1, 2, 5, 10)


def plot_step_curves(
    steps: Sequence[float], series: Mapping[str, ArrayLike], selected_step: int | None = None
) -> Chart:
    """Plot `series` (fractions, keyed by label) against `steps`, and mark `selected_step`."""
    axes = _create_axes("step")
    _plot_series(axes, steps, series, marker="o")
    _draw_vertical_lines(axes, [] if selected_step is None else [selected_step], "selected")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    return _render_chart(axes, f"{', '.join(series)} over the steps of the run")


def plot_cutoff_curves(
    cutoffs: ArrayLike,
    series: Mapping[str, ArrayLike],
    thresholds: Iterable[float],
    population: str,
) -> Chart:
    """Plot `series` (fractions of `population`) against entropy `cutoffs`; mark `thresholds`."""
    axes = _create_axes("entropy cut-off (nats)", f"share of {population}")
    axes.set_xscale("log")
    axes.xaxis.set_minor_locator(NullLocator())
    _plot_series(axes, cutoffs, series)
    _draw_vertical_lines(axes, thresholds, "threshold")
    return _render_chart(axes, f"{', '.join(series)} against the entropy cut-off")


def plot_accuracy_scatter(
    metric_name: str,
    metric_values: Sequence[float],
    accuracies: Sequence[float],
    selected_index: int,
) -> Chart:
    """Plot accuracy on B against a metric, one point per checkpoint, and mark `selected_index`."""
    axes = _create_axes(metric_name, "accuracy on B")
    axes.plot(metric_values, accuracies, "-", color=BLUE, alpha=0.25, linewidth=1)
    axes.plot(metric_values, accuracies, "o", color=BLUE, markersize=4)
    for label, index, marker, color in (
        ("start", 0, "s", TEXT_COLOR),
        ("selected", selected_index, "o", ORANGE),
    ):
        x = metric_values[index]
        y = accuracies[index]
        axes.plot(x, y, marker, color=color, label=label, markersize=10, fillstyle="none")
    axes.margins(0.1)
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=TICK_MULTIPLES))
    axes.xaxis.set_major_formatter(_format_percent_tick)
    return _render_chart(axes, f"accuracy on B against {metric_name}, for each checkpoint")


def _create_axes(x_label: str, y_label: str = "") -> Axes:
    axes = Figure(FIGURE_SIZE_INCHES, DOTS_PER_INCH).add_axes(PLOT_AREA)
    axes.set_xlabel(x_label, color=GRAY, fontsize=FONT_SIZE)
    axes.set_ylabel(y_label, color=GRAY, fontsize=FONT_SIZE)
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=TICK_MULTIPLES))
    axes.yaxis.set_major_formatter(_format_percent_tick)
    axes.tick_params(colors=GRAY, labelsize=FONT_SIZE, length=0)
    axes.spines[:].set_visible(False)
    axes.grid(color=GRID_COLOR, linewidth=0.6)
    return axes


def _format_percent_tick(fraction: float, position: float) -> str:
    return f"{round(100 * fraction, 6):zg}%"


def _plot_series(
    axes: Axes, xs: ArrayLike, series: Mapping[str, ArrayLike], marker: str = ""
) -> None:
    for (label, ys), (color, line_style) in zip(series.items(), LINE_STYLES, strict=False):
        axes.plot(xs, ys, marker + line_style, color=color, label=label, markersize=3)
    axes.set_ylim(-0.03, 1.03)
    axes.set_yticks([0, 0.25, 0.5, 0.75, 1])


def _draw_vertical_lines(axes: Axes, positions: Iterable[float], label: str) -> None:
    for index, position in enumerate(positions):
        axes.axvline(position, color=TEXT_COLOR, linestyle=":", label=None if index else label)


def _render_chart(axes: Axes, description: str) -> Chart:
    entry_count = len(axes.get_legend_handles_labels()[0])
    axes.legend(
        loc="lower center",
        bbox_to_anchor=(0.42, 1),
        ncols=2 if entry_count > 3 else entry_count,
        frameon=False,
        fontsize=FONT_SIZE,
        labelcolor=TEXT_COLOR,
        borderpad=0,
        borderaxespad=0.3,
        columnspacing=1,
        labelspacing=0.2,
        handletextpad=0.4,
    )
    png = BytesIO()
    axes.figure.canvas.print_figure(png, format="png", dpi=DOTS_PER_INCH)
    return Chart(encode_png_uri(png.getvalue()), description)
