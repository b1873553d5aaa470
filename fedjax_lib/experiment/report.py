"""report.html: one page that needs no network."""

import io
import itertools
from importlib import resources

import jinja2
import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedjax_lib.experiment.config import to_toml
from fedjax_lib.experiment.folder import Row
from fedjax_lib.experiment.schema import Config

Curves = dict[str, tuple[list[float], list[float]]]


def render_report(config: Config, rows: list[Row], summary: Row) -> str:
    split = config.evaluation.split
    charts = {
        f"Accuracy on {split} data": _curves(
            rows,
            global_accuracy="global model",
            personal_accuracy_mean="clients' models, mean",
            personal_accuracy_worst_tenth="clients' models, worst tenth",
            held_out_accuracy_mean="held-out clients, mean",
        ),
        "Loss": _curves(
            rows,
            global_loss=f"global model, {split}",
            personal_loss_mean=f"clients' models, {split}",
            train_loss="local training",
        ),
        "Scores by class": _curves(
            rows, global_macro_f1="macro-F1", personal_macro_f1="macro-F1, clients' models", forgetting="forgetting"
        ),
        "Gradient dissimilarity": _curves(
            rows, gradient_dissimilarity="mean squared distance from the pooled gradient"
        ),
        "Client drift": _curves(rows, client_drift="distance moved in local training"),
        "Megabytes sent so far": {
            label: (rounds, list(itertools.accumulate(count / 1e6 for count in counts)))
            for label, (rounds, counts) in _curves(rows, bytes_down="to clients", bytes_up="from clients").items()
        },
        "Clients a round": _curves(rows, replies="usable replies", dropouts="dropped out", rejected="not finite"),
    }
    template = (resources.files(__package__) / "report.html").read_text("utf-8")
    return jinja2.Template(template, autoescape=True).render(
        config=config,
        config_text=to_toml(config),
        summary=summary,
        charts={title: _draw(curves) for title, curves in charts.items() if curves},
    )


def _curves(rows: list[Row], **labels: str) -> Curves:
    """The rounds and values of each metric that has any, by its label."""
    known = {
        label: [(row["round"], row[name]) for row in rows if row.get(name) is not None]
        for name, label in labels.items()
    }
    return {label: ([x for x, _ in points], [y for _, y in points]) for label, points in known.items() if points}


def _draw(curves: Curves) -> str:
    figure = Figure(figsize=(5.2, 3.2))
    figure.subplots_adjust(left=0.12, right=0.97, top=0.96, bottom=0.15)
    axes = figure.add_subplot(xlabel="round")
    for (label, (rounds, values)), style in zip(curves.items(), ("-", "--", ":", "-."), strict=False):
        axes.plot(rounds, values, style, label=label, marker="o" if len(rounds) < 12 else None)
    axes.xaxis.set_major_locator(MaxNLocator(nbins=6, integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    svg = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fedjax_lib"}):
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return "<svg" + svg.getvalue().partition("<svg")[2]
