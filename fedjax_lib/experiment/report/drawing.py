"""Charts as SVG, PDF and PNG."""

import io
import math
import re
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends import backend_agg, backend_pdf, backend_svg  # noqa: F401  (loaded while the run compiles)
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.transforms import Bbox

from fedjax_lib.experiment.report.charts import ROUNDS, Axis, Chart, Curves, Line, Partition, Trials
from fedjax_lib.experiment.report.labels import plain, setting

# Okabe and Ito's colours, which stay apart under colour blindness. The dashes tell lines apart in grey too.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#808080")
_DASHES = ((), (4, 1.5), (1, 1.2), (5, 1.2, 1, 1.2), (8, 2), (2.5, 2.5), (4, 1, 1, 1, 1, 1), (1, 2.5))
_MARKERS = "os^DvP<>"
_CROSS: dict[str, Any] = {"marker": "x", "linestyle": "", "markersize": 7, "markeredgewidth": 1.4, "clip_on": False}
_SLANTED: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
_INK = "#1c2430"
_GREY = "#6b7480"
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    "font.size": 9.5,
    "svg.fonttype": "none",
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "grid.color": "#e3e6ea",
    "axes.axisbelow": True,
    "lines.linewidth": 1.6,
    "lines.markersize": 4.5,
    **dict.fromkeys(("axes.edgecolor", "xtick.color", "ytick.color"), _GREY),
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"), _INK),
}
_INCHES = (4.6, 3.0)
_AXES = (0.16, 0.16, 0.81, 0.81)
_DPI = 200
_LEGEND_CHARACTERS = 46
_LABEL_CHARACTERS = 34
_TICK_CHARACTERS = 14
_FEW_POINTS = 12
_MOST_TICKS = 12
_MOST_NAMED = 12
_HEADROOM = 3  # Times the largest value of the seeds that did not diverge.
_LOG_RATIO = 30  # Positive values that differ by this factor get a logarithmic axis.
_NO_METADATA = {"svg": ("Creator", "Date", "Format", "Type"), "pdf": ("CreationDate",), "png": ()}


class Drawing(NamedTuple):
    svg: str
    pdf: bytes
    png: bytes


def draw(chart: Chart, name: str) -> Drawing:
    """`name` keeps the ids of the SVG apart from those of others on its page."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()  # A user's own settings could hand the labels to TeX.
        matplotlib.rcParams.update(_STYLE | {"svg.hashsalt": name})
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure(_INCHES)
        backend_agg.FigureCanvasAgg(figure)
        match chart:
            case Curves():
                _curves(figure.add_axes(_AXES), chart)
            case Trials():
                _trials(figure.add_axes(_AXES), chart)
            case Partition():
                _partition(figure, chart)
        # Measured once for all three formats: a layout engine would double the cost of each.
        box = Bbox.union([figure.bbox_inches.frozen(), figure.get_tightbbox().padded(0.04)])
        svg, pdf, png = (_saved(figure, kind, box) for kind in ("svg", "pdf", "png"))
    return Drawing(re.sub(r'<g id="[^"]*"', "<g", "<svg" + svg.decode().partition("<svg")[2]), pdf, png)


def _saved(figure: Figure, kind: str, box: Bbox) -> bytes:
    file = io.BytesIO()
    options: dict[str, Any] = {"pil_kwargs": {"compress_level": 3}} if kind == "png" else {}
    figure.savefig(file, format=kind, dpi=_DPI, bbox_inches=box, metadata=dict.fromkeys(_NO_METADATA[kind]), **options)
    return file.getvalue()


def _curves(axes: Axes, chart: Curves) -> None:
    sound = [line for line in chart.lines if not line.diverged] or chart.lines
    values = np.concatenate([np.r_[line.low, line.high] for line in sound]) / chart.y.unit
    totals = np.array([line.x.max() for line in sound])
    if chart.y.may_be_logarithmic and _spans_decades(values):
        _logarithmic(axes, "y", values)
    if chart.x.may_be_logarithmic and _spans_decades(totals[totals > 0]):
        _logarithmic(axes, "x", np.concatenate([line.x[line.x > 0] for line in sound]))
    if chart.x == ROUNDS:
        axes.xaxis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))

    # A seed that explodes leaves the figure, so that the others stay readable.
    ceiling = _HEADROOM * np.abs(values).max() or math.inf
    crowded = max(line.style for line in chart.lines) >= _MOST_NAMED
    legend: dict[int, tuple[str, Artist]] = {}
    for line in chart.lines:
        look = _look(line, crowded)
        x = line.x / chart.x.unit
        y = np.clip(line.y / chart.y.unit, -2 * ceiling, 2 * ceiling)
        free = chart.x.may_be_logarithmic and not x.any()
        legend.setdefault(line.style, (line.label + (" (at no cost)" if free else ""), Line2D([], [], **look)))
        if line.diverged:
            axes.plot(x, y, **look)[0].set_linewidth(0.7)
            axes.plot(x[-1], np.clip(y[-1], -ceiling, ceiling), color=look["color"], **_CROSS)
        elif free:
            axes.axhline(y[-1], **look).set_marker("")
        else:
            axes.plot(x, y, **look)
            _band(axes, x, line.low / chart.y.unit, line.high / chart.y.unit, look["color"])

    entries = list(legend.values()) if chart.legend and not crowded else []
    if math.isfinite(chart.target):
        entries.append(("target", axes.axhline(chart.target / chart.y.unit, color=_GREY, linewidth=0.7)))
    if any(line.diverged for line in chart.lines):
        entries.append(("diverged", Line2D([], [], color=_INK, **_CROSS)))
        axes.set_ylim(*np.clip(axes.get_ylim(), -ceiling, ceiling))
    _finish(axes, chart.x.label, chart.y, entries)


def _look(line: Line, crowded: bool) -> dict[str, Any]:
    if crowded:
        return {"color": _COLOURS[0], "linewidth": 0.7, "alpha": 0.5, "marker": "." if len(line.x) == 1 else ""}
    lap, index = divmod(line.style, len(_COLOURS))
    marked = len(line.x) < _FEW_POINTS and not (line.diverged or line.stepped)
    marker = _MARKERS[index - lap] if marked else ""
    return {"color": _COLOURS[index], "dashes": _DASHES[index - lap], "marker": marker}


def _band(axes: Axes, x: np.ndarray, low: np.ndarray, high: np.ndarray, colour: str) -> None:
    if len(x) == 1:
        axes.vlines(x, low, high, colour, alpha=0.4)
    elif (high > low).any():
        axes.fill_between(x, low, high, color=colour, alpha=0.16, linewidth=0)


def _trials(axes: Axes, chart: Trials) -> None:
    values = [trial.value for trial in chart.trials]
    upright = True
    if all(isinstance(value, int | float) and not isinstance(value, bool) for value in values):
        x = np.array(values, float)
        if _spans_decades(x):
            _logarithmic(axes, "x", x)
    else:
        names = list(dict.fromkeys(map(setting, values)))
        x = np.array([names.index(setting(value)) for value in values], float)
        upright = _name_columns(axes, names)
        axes.set_xlim(-0.5, len(names) - 0.5)
    y, deviation = np.array([(trial.mean, trial.deviation) for trial in chart.trials]).T / chart.y.unit
    diverged, best = np.array([(trial.diverged, trial.best) for trial in chart.trials]).T
    if chart.y.may_be_logarithmic and _spans_decades(y[np.isfinite(y)]):
        _logarithmic(axes, "y", y[np.isfinite(y)])

    whole = np.isfinite(y) & ~diverged
    entries = list[tuple[str, Artist]]()
    axes.vlines(x, y - deviation, y + deviation, _COLOURS[0], linewidth=1, alpha=0.4)
    if whole.any():
        entries.append(("a setting", axes.plot(x[whole], y[whole], "o", color=_COLOURS[0], alpha=0.7)[0]))
    if diverged.any():
        entries.append(("a seed diverged", axes.plot(x[diverged], y[diverged], color=_INK, **_CROSS)[0]))
        lost = x[np.isnan(y)]  # No seed is left to give these a score.
        worst_edge = float(not chart.higher_is_better)
        axes.plot(lost, np.full_like(lost, worst_edge), color=_INK, transform=axes.get_xaxis_transform(), **_CROSS)
    if best.any():
        entries.append(("best", axes.plot(x[best], y[best], "*", color=_COLOURS[1], markersize=13)[0]))
    _finish(axes, chart.key, chart.y, entries, upright)


def _partition(figure: Figure, chart: Partition) -> None:
    heat = figure.add_axes((0.16, 0.16, 0.6, 0.7))
    scale = figure.add_axes((0.16, 0.88, 0.6, 0.03))
    sizes = figure.add_axes((0.79, 0.16, 0.18, 0.7))
    examples = chart.counts.sum(axis=1)
    shares = 100 * chart.counts / np.maximum(examples, 1)[:, None]
    image = heat.imshow(shares, "Blues", vmin=0, aspect="auto", interpolation="nearest")
    figure.colorbar(
        image, scale, location="top", label="share of the client's examples (%)", ticks=ticker.MaxNLocator(4)
    )
    rows = _some(len(chart.clients))
    heat.set_yticks(rows, [_shortened(chart.clients[row], _TICK_CHARACTERS) for row in rows])
    _name_columns(heat, chart.labels)
    heat.set(xlabel="label", ylabel="client")
    edges = np.arange(len(examples) + 1) - 0.5
    sizes.stairs(examples, edges, orientation="horizontal", fill=True, color=_GREY)
    sizes.set(xlabel="examples", ylim=heat.get_ylim(), yticks=[], xticks=[examples.max()])


def _name_columns(axes: Axes, names: Sequence[str]) -> bool:
    """Returns whether the names fit side by side."""
    columns = _some(len(names))
    shown = [_shortened(names[column], _TICK_CHARACTERS) for column in columns]
    upright = (max(map(len, shown)) + 1) * len(shown) <= 36
    axes.set_xticks(columns, shown, **{} if upright else _SLANTED)
    return upright


def _finish(axes: Axes, x: str, y: Axis, entries: Sequence[tuple[str, Artist]], upright: bool = True) -> None:
    where = f"\non {y.split} data" if y.split else ""
    axes.set(xlabel=_wrapped(x, _LEGEND_CHARACTERS, 1), ylabel=_wrapped(y.label, _LABEL_CHARACTERS, 2) + where)
    axes.grid(True, axis="y")
    if not entries:
        return
    labels = [_wrapped(label, _LEGEND_CHARACTERS, 3) for label, _ in entries]
    columns = max(1, (_LEGEND_CHARACTERS + 10) // (max(map(len, labels)) + 7))
    below = (0.42, -0.19 if upright else -0.44)
    legend = axes.legend(
        [handle for _, handle in entries], ["-"] * len(labels), loc="upper center", bbox_to_anchor=below,
        ncols=columns, frameon=False, columnspacing=1.2, handlelength=2.4, handletextpad=0.5, labelspacing=0.3,
    )  # fmt: skip
    for text, label in zip(legend.get_texts(), labels, strict=True):  # Matplotlib 3.9 drops a label that begins "_".
        text.set_text(label)


def _spans_decades(values: np.ndarray) -> bool:
    return bool(len(values)) and 0 < values.min() * _LOG_RATIO <= values.max()


def _logarithmic(axes: Axes, which: str, values: np.ndarray) -> None:
    """Matplotlib's own labels for such an axis are mathtext, which is off."""
    axes.set(**{f"{which}scale": "log"})
    axis = axes.xaxis if which == "x" else axes.yaxis
    narrow = values.max() < 500 * values.min()
    axis.set_major_locator(ticker.LogLocator(subs=(1, 3) if narrow else (1,), numticks=7))
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axis.set_minor_locator(ticker.NullLocator())


def _some(count: int) -> range:
    return range(0, count, math.ceil(count / _MOST_TICKS))


def _shortened(text: str, most: int) -> str:
    """Without its middle, as similar names tend to differ at an end."""
    text = plain(text)
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-((most - 1) // 2) :]}"


def _wrapped(text: str, width: int, lines: int) -> str:
    return "\n".join(textwrap.wrap(_shortened(text, width * lines), width))
