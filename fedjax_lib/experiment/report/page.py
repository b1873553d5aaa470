"""report.html: one page that needs no network, with its figures and tables as files beside it."""

from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path

import jinja2
import markupsafe

from fedjax_lib.experiment.report import facts, formats, labels
from fedjax_lib.experiment.report.comparison import MOST_DRAWN, Comparison, SeedGroup
from fedjax_lib.experiment.report.curves import MOST_POINTS
from fedjax_lib.experiment.report.drawing import draw
from fedjax_lib.experiment.report.figures import Figures, trials_of
from fedjax_lib.experiment.report.files import file_name, write_files
from fedjax_lib.experiment.report.tables import cells, tabulate
from fedjax_lib.experiment.stored.runs import StoredRun

_MOST_DRAWN_OF_A_SWEEP = 5
_TABLES = {"table.csv": formats.to_csv, "table.md": formats.to_markdown, "table.tex": formats.to_latex}


def write_report(
    groups: Mapping[str, Sequence[StoredRun]],
    out: Path,
    *,
    title: str,
    split: str = "test",
    score: str | None = None,
    target: float | None = None,
    best: str | None = None,
    settings: Mapping[str, Mapping[str, object]] | None = None,
    notes: Sequence[str] = (),
) -> None:
    """Write report.html, figures/*.pdf and *.png and, for several runs, table.csv, table.md and table.tex.

    Args:
        groups: For each label, a run for each seed.
        out: The folder to write in.
        title: The page's heading.
        split: Where the final scores come from. Unless it is "test", only `best` or a lone run shows test scores.
        score: The score that ranks the groups and has a target. By default that of `metrics.main`.
        target: By default, just under the best that the weakest seed of the leading groups reaches.
        best: The label of a sweep's winner.
        settings: For each label of a sweep, the keys that were varied and their values.
        notes: Remarks for the reader.
    """
    swept = best is not None or settings is not None
    alone = sum(map(len, groups.values())) == 1
    comparison = Comparison(groups, split, score, target, revealed=next(iter(groups)) if alone and not swept else best)
    drawn = comparison.ranking[:_MOST_DRAWN_OF_A_SWEEP]
    if not swept:
        drawn = [group for group in comparison.groups if group in comparison.ranking[:MOST_DRAWN]]
    featured = comparison.ranking[0] if best is not None or len(groups) == 1 else None

    figures = Figures(comparison, drawn)
    sections: dict[str, list[dict[str, str]]] = {}
    files: dict[str, bytes] = {}
    for section, members in ({"Settings": trials_of(comparison, settings or {}, best)} | figures.sections).items():
        for chart in members:
            name = file_name(chart.title, {Path(file).stem for file in files})
            svg, files[f"figures/{name}.pdf"], files[f"figures/{name}.png"] = draw(chart, name)
            sections.setdefault(section, []).append({"title": chart.title, "name": name, "svg": markupsafe.Markup(svg)})

    table = None
    if not alone:
        frame = tabulate(comparison)
        frame = frame.loc[[group.label for group in comparison.ranking]] if swept else frame
        files |= {name: convert(frame).encode() for name, convert in _TABLES.items()}
        table = cells(frame)._replace(leader=0) if best is not None else cells(frame)

    shared_config, own_configs = facts.configs(comparison)
    page = _template().render(
        title=title,
        introduction=facts.introduction(comparison),
        best=best,
        headlines=facts.headlines(comparison, featured) if featured else {},
        notes=list(dict.fromkeys([*notes, *facts.warnings_of(comparison)])),
        table=table,
        key=_key(comparison, drawn),
        sections=sections,
        steady={labels.words(name): labels.number(value) for name, value in figures.steady.items()},
        finals=facts.final_scores(comparison, [featured] if featured else drawn),
        config=shared_config.split("\n"),
        own_configs=own_configs,
    )
    write_files(Path(out), page, files)


def _key(comparison: Comparison, drawn: Sequence[SeedGroup]) -> list[str]:
    """How to read the curves."""
    remarks = {
        f"Curves are of the best {len(drawn)} of {len(comparison.groups):,} settings.": len(drawn)
        < len(comparison.groups),
        "A line is the mean of the seeds that got so far without diverging, and its band spans them.": any(
            len(group.traces) > 1 for group in drawn
        ),
        "Long curves are averaged over neighbouring rounds, and the band spans those too.": any(
            len(trace.run.rows) > MOST_POINTS for group in drawn for trace in group.traces
        ),
    }
    return [remark for remark, applies in remarks.items() if applies]


def _template() -> jinja2.Template:
    def printable(value: object) -> object:
        return value if isinstance(value, markupsafe.Markup) else labels.plain(value)

    source = (resources.files(__package__) / "page.html").read_text("utf-8")
    return jinja2.Template(source, autoescape=True, finalize=printable, trim_blocks=True, lstrip_blocks=True)
