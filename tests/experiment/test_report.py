"""Reports, figures and tables, from run folders that are made by hand."""

import csv
import io
import json
import math
import os
import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from commands import cli
from markdown_it import MarkdownIt
from rich.console import Console
from run_folders import make_run

from fedjax_lib.errors import UsageError
from fedjax_lib.experiment.report import formats, grouped, labels, print_table, table, write_report
from fedjax_lib.experiment.report.comparison import Comparison
from fedjax_lib.experiment.report.drawing import draw
from fedjax_lib.experiment.report.figures import Figures, trials_of
from fedjax_lib.experiment.report.files import file_name, write_files
from fedjax_lib.experiment.report.tables import cells
from fedjax_lib.experiment.results import Run
from fedjax_lib.experiment.stored import caveats

SCRIPT = "</svg><script>alert(1)</script>"
HOSTILE = [
    SCRIPT,
    '"><img src=x onerror=alert(1)>',
    r"_$\nocommand{$ ]]> &amp; [/b]",
    "=SUM(A1)",
    " @a|b *c* _d_ `e` [f](g)",
    r"[1] \input{x} 5% a_b #~^ --",
    "日本語 https://a.b/c",
]


@pytest.fixture
def run(tmp_path):
    paths = (tmp_path / f"run{index}" for index in range(1000))
    return lambda *curve, **options: make_run(next(paths), curve, **options)


def charts(groups, split="test", score=None):
    study = Comparison(groups, split, score, None)
    return {chart.title: chart for section in Figures(study, study.groups).sections.values() for chart in section}


def texts_of(chart):
    return [text.text for text in ElementTree.fromstring(draw(chart, "a").svg).iterfind(".//{*}text")]


def printed(frame):
    console = Console(file=io.StringIO(), width=100)
    print_table(frame, console)
    return console.file.getvalue()


# The table.


def test_the_table_has_the_mean_the_spread_and_the_cost_of_the_target(run):
    seeds = [run(0.5, 0.8, 0.9), run(0.5, None, 0.6, 0.8, seed=1), run(0.5, 0.6, 0.7, seed=2)]
    timed = run(0.9, 0.9, each={"seconds": lambda round_: 7 * round_, "epsilon": lambda round_: round_, "delta": 1e-5})
    frame = table({"a": seeds, "b": [timed]}, target=0.8)
    expected = {
        "seeds": 3,
        "global_accuracy": 0.8,
        "global_accuracy_sd": 0.1,
        "personal_accuracy_mean": 0.78,
        "personal_accuracy_worst_tenth": 0.7,
        "reached": 2,
        "rounds_to_target": 3,
        "rounds_to_target_sd": 2**0.5,
        "bytes_to_target": 1200,
    }
    assert frame.loc["a", list(expected)].to_dict() == pytest.approx(expected)
    assert frame.loc["a", ["seconds_to_target", "epsilon"]].isna().all()
    assert frame.loc["b", ["seconds_to_target", "epsilon", "delta"]].tolist() == [7, 2, 1e-5]
    assert math.isnan(frame.loc["b", "global_accuracy_sd"])
    assert {dtype.kind for dtype in frame.dtypes} == {"i", "f"}
    assert not {"epsilon", "seconds_to_target"} & set(table({"a": seeds}))


def test_seeds_that_failed_are_counted_beside_the_mean_and_never_lead(run):
    lost = {"test": {"global_accuracy": None, "personal_accuracy_mean": None}}
    flaky = [run(0.9), run(0.1, status="diverged"), run(0.2, summary=lost), run(0.3, status="interrupted")]
    groups = {"flaky": flaky, "dead": [run(0.1, status="diverged")], "sound": [run(0.6)]}
    frame = table(groups, score="global_accuracy")
    assert frame.loc["flaky", ["seeds", "diverged", "unfinished", "global_accuracy"]].tolist() == [4, 2, 1, 0.9]
    assert [group.label for group in Comparison(groups, "test", "global_accuracy", None).ranking] == [
        "sound",
        "flaky",
        "dead",
    ]
    for text in (printed(frame), formats.to_markdown(frame), formats.to_latex(frame)):
        assert "4 (2 diverged, 1 unfinished)" in text
        assert "1 (1 diverged)" in text
    assert "1 (1 diverged)" in printed(table({"dead": groups["dead"]}))


def test_the_default_target_is_just_within_reach_of_every_leading_seed(run):
    groups = {"a": [run(0.3, 0.876, 0.7), run(0.95, seed=1)], "b": [run(0.99), run(0.1, seed=1, status="diverged")]}
    assert table(groups)[["target", "reached"]].to_numpy().tolist() == [[0.87, 2], [0.87, 1]]
    losses = table(groups, score="global_loss")  # The weakest best is 0.124.
    assert losses[["target", "reached"]].to_numpy().tolist() == [[0.13, 2], [0.13, 1]]
    assert "global loss of 0.13 or less" in formats.to_markdown(losses)
    many = table({str(percent): [run(percent / 100)] for percent in range(10, 100, 5)})
    assert (many["target"].iloc[0], many["reached"].sum()) == (0.6, 8)
    search = {str(percent): [run(percent / 100, split="validation")] for percent in (10, 70, 80, 90)}
    assert table(search, split="validation")["target"].iloc[0] == 0.7


def test_rounds_to_target_are_no_finer_than_the_evaluations(run):
    def every_tenth(*scores):
        return run(*(each for score in scores for each in [*[None] * 9, score]))

    coarse = [every_tenth(0.5, 0.9, 0.9), every_tenth(0.5, 0.5, 0.9), every_tenth(0.5, 0.5, 0.9)]
    frame = table({"coarse": coarse, "fine": [run(0.5, 0.9), run(0.5, 0.5, 0.9), run(0.5, 0.5, 0.9)]}, target=0.9)
    assert frame["evaluated_every"].tolist() == [10, 1]
    assert [row[-2:] for row in cells(frame).rows] == [["at most 30", "at most 10.7 kB"], ["3", "1.07 kB"]]


def test_troubles_show_in_every_table_and_on_the_page(run, tmp_path, drawn):
    aborted = run(0.5, seed=1, summary={"troubles": ["14 of 20 rounds were aborted."]})
    write_report({"a": [aborted]}, tmp_path / "alone", title="")
    assert "14 of 20 rounds were aborted." in (tmp_path / "alone/report.html").read_text("utf-8")

    groups = {"a": [run(0.5), aborted], "b": [run(0.6, status="diverged")], "c": [run(0.6, summary={"rejected": 2})]}
    write_report(groups, tmp_path, title="")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert all(line in page for line in ("a, seed 1: 14 of 20", "b, seed 0: Training diverged", "c, seed 0: Some rep"))
    assert all("2 (1 troubled)" in (tmp_path / f"table.{kind}").read_text("utf-8") for kind in ("md", "tex"))
    assert table(groups)["troubled"].tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("status", "config", "summary", "reason"),
    [
        ("finished", {"repeatable": False}, {"private": True}, None),
        ("interrupted", {"repeatable": False}, {}, None),
        ("finished", {"repeatable": True}, {"private": False}, "came from the seed"),
        ("interrupted", {"repeatable": True}, {}, "came from the seed"),
        ("finished", {}, {}, "came from the seed"),
        ("finished", {"repeatable": False}, {"private": False, "epsilon": None}, "epsilon is infinite"),
    ],
)
def test_an_epsilon_that_guarantees_nothing_is_called_not_private(run, status, config, summary, reason):
    noised = run(0.5, status=status, each={"epsilon": 2.0, "delta": 1e-5}, config=config, summary=summary)
    frame = table({"dp": [noised], "plain": [run(0.6)]})
    assert frame["private"].tolist() == pytest.approx([int(reason is None), math.nan], nan_ok=True)
    for text in (printed(frame), formats.to_markdown(frame), formats.to_latex(frame)):
        assert text.count("NOT") == bool(reason)
    assert [reason in line for line in caveats.of_run(noised)] == [True] * bool(reason)


def test_the_page_of_a_repeatable_run_says_that_it_is_not_private(run, tmp_path, drawn):
    noised = run(0.5, config={"repeatable": True}, summary={"epsilon": 2.0, "delta": 1e-5, "private": False})
    write_report({"dp": [noised]}, tmp_path, title="")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "2 (NOT private)" in page
    assert "This run is NOT private: the noise came from the seed" in page


@pytest.mark.parametrize("repeatable", [False, True])
def test_a_private_runs_charts_show_nothing_of_single_rounds(run, repeatable):
    each = dict.fromkeys(["epsilon", "steps", "clipped"], lambda round_: round_ / 4)
    comparison = Comparison({"a": [run(0.5, 0.6, each=each, config={"repeatable": repeatable})]}, "test", None, None)
    titles = [chart.title for charts in Figures(comparison, comparison.groups).sections.values() for chart in charts]
    assert "Epsilon" in titles
    shown = [title for title in titles if re.search("steps|clipped|bytes|sent", title.lower())]
    assert bool(shown) == repeatable


def test_a_page_with_a_private_run_shows_no_client_names_or_label_counts(run, tmp_path, drawn):
    named = {"clients": {"names": ["Mercy", "B", "C", "D"]}}
    private = run(0.5, summary={"epsilon": 2.0, "private": True}, **named)
    plain = run(0.6, summary={"notes": ["Mercy has 3 rows without a label."]}, **named)
    for groups, shows in (({"a": [private]}, False), ({"a": [private], "b": [plain]}, False), ({"b": [plain]}, True)):
        drawn.clear()
        write_report(groups, tmp_path / "out", title="")
        assert bool(re.search("Mercy|training example", (tmp_path / "out/report.html").read_text("utf-8"))) == shows
        assert any(hasattr(chart, "counts") for chart in drawn) == shows


def test_a_float32_score_reaches_the_target_that_it_equals(run):
    assert table({"a": [run(0.5, float(np.float32(0.9)))]}, target=0.9).loc["a", "rounds_to_target"] == 2


def test_methods_with_and_without_a_global_model_meet_on_the_personal_score(run):
    groups = {"fedavg": [run(0.5, 0.81)], "local": [run(0.9, 0.9, has_global=False, cost=0)]}
    frame = table(groups, target=0.8)
    assert frame["reached"].tolist() == [0, 1]  # FedAvg's global 81% is 79% on the mean client.
    assert frame["global_accuracy"].isna().tolist() == [False, True]
    figures = charts(groups)
    assert next(iter(figures)) == "Personal accuracy"
    assert [line.y[-1] for line in figures["Personal accuracy"].lines] == pytest.approx([0.79, 0.88])
    assert "local (at no cost)" in texts_of(figures["Personal accuracy against bytes"])


def test_a_run_without_noise_has_an_infinite_epsilon(run):
    frame = table({"a": [run(0.5, each={"epsilon": None}, summary={"epsilon": None})]})
    assert frame.loc["a", "epsilon"] == math.inf
    assert r"$\infty$" in formats.to_latex(frame)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"score": "global_acuracy"}, "Did you mean 'global_accuracy'"),
        ({"split": "dev"}, "Unknown split 'dev'"),
        ({"target": math.nan}, "finite"),
        ({"best": "b"}, "Unknown group 'b'"),
        ({"groups": {"a": []}}, "at least one run"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(run, tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        write_report(**{"groups": {"a": [run(0.5)]}, "out": tmp_path / "out", "title": ""} | options)
    assert not (tmp_path / "out").exists()


def test_the_widest_table_fits_100_columns_with_its_numbers_whole(run):
    each = {"seconds": 12345.6, "epsilon": 1234.5}
    seeds = [run(0.5, each=each), run(0.9, each=each), run(0.1, status="diverged"), run(0.1, status="interrupted")]
    text = printed(table({"algorithm.learning_rate=0.00123, algorithm.server_learning_rate=0.3": seeds}))
    assert max(map(len, text.splitlines())) <= 100
    for cell in (
        "70.0 ± 28.3",
        "68.0 ± 28.3",
        "60.0 ± 28.3",
        "2 of 4",
        "400 B",
        "12,346",
        "1,234",
        "algorithm.learning_rate",
    ):
        assert cell in text


def test_labels_stay_text_in_every_format_of_the_table(run):
    frame = table({label: [run(0.5)] for label in [*HOSTILE, "\tA\r\n\x1b[2J\ud800"]})
    labels = [*HOSTILE, " A  \ufffd[2J\ufffd"]

    rows = list(csv.DictReader(io.StringIO(formats.to_csv(frame))))
    assert [row["group"] for row in rows] == ["'" * (label.strip()[0] in "=@") + label for label in labels]
    assert {(row["global_accuracy"], row["score"], row["split"]) for row in rows} == {
        ("0.5", "global_accuracy", "test")
    }

    html = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(formats.to_markdown(frame))
    firsts = [row[0] for row in ElementTree.fromstring(f"<a>{html}</a>").iterfind(".//tbody/tr")]
    assert [(cell.text, len(cell)) for cell in firsts] == [(label.strip(), 0) for label in labels]

    latex = formats.to_latex(frame)
    assert r"{}[1] \textbackslash{}input\{x\} 5\% a\_b \#\textasciitilde{}\textasciicircum{} -{}- & 1 & 50.0" in latex
    assert not {"nocommand", "input"} & set(re.findall(r"\\([a-z]+)", latex))
    assert {len(re.findall(r"(?<!\\)&", line)) for line in latex.splitlines() if line.endswith(r"\\")} == {7}

    assert "[/b]" in printed(frame)
    assert "\x1b" not in printed(frame)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (labels.estimate("global_loss", 0.07812, 0.00312), "0.0781 ± 0.0031"),
        (labels.estimate("global_return", -1234.5, 56.7), "-1,234 ± 57"),
        (labels.estimate("global_loss", 3.21e30, 1.2e30), "3.21e+30 ± 1e+30"),
        (labels.estimate("global_loss", 0, 0), "0 ± 0"),
        (labels.byte_count(999_900), "1 MB"),
        (labels.byte_count(0), "0 B"),
    ],
)
def test_numbers_of_any_size_are_readable(text, expected):
    assert text == expected


# Grouping.


def test_runs_are_grouped_over_seeds_and_labelled_by_what_differs(run):
    def member(seed=0, skew=0.5, attack_seed=None, **algorithm):
        attack = {"name": "noise", "seed": seed if attack_seed is None else attack_seed}
        partition = {"name": "dirichlet", "alpha": skew}
        config = {"algorithm": {"name": "fedavg", **algorithm}, "partition": partition, "attack": attack}
        return run(0.5, seed=seed, config=config | {"checkpoint": {"every": 1 + seed}})

    def sizes(*runs):
        return {label: len(members) for label, members in grouped(runs).items()}

    first = member()
    assert sizes(first, member(1), Run(first.path / ".." / first.path.name)) == {"fedavg on digits": 2}
    assert sizes(first, member(name="fedprox", mu=1), member(1)) == {"fedavg": 2, "fedprox": 1}
    assert [*sizes(first, member(name="fedprox", mu=1), member(name="fedprox", mu=2))] == [
        "fedavg",
        "fedprox, mu=1",
        "fedprox, mu=2",
    ]
    assert [*sizes(first, member(clip=2))] == ["clip=none", "clip=2"]
    assert next(iter(sizes(member(alpha=1), member(skew=0.1, alpha=2)))) == "algorithm.alpha=1, partition.alpha=0.5"
    assert len(sizes(first, member(attack_seed=7))) == 2
    unlike = [member(name=name, a=a, b=a, c=a, d=a) for name, a in (("fedavg", 1), ("fedavg", 2), ("moon", 2))]
    assert [*sizes(*unlike)] == ["fedavg, a=1", "fedavg, a=2", "moon, a=2"]


# What the figures show.


def test_a_band_spans_seeds_of_unequal_length_and_a_diverged_seed_stands_apart(run):
    seeds = [run(0.2, 0.4, 0.6, 0.8), run(0.4, None, 0.8, cost=1000), run(0.1, 0.1, status="diverged")]
    figures = charts({"a": seeds, "b": [run(0.5)]})
    mean, diverged, _ = figures["Global accuracy"].lines
    expected = [[1, 2, 3, 4], [0.3, 0.5, 0.7, 0.8], [0.2, 0.4, 0.6, 0.8], [0.4, 0.6, 0.8, 0.8]]
    np.testing.assert_allclose([mean.x, mean.y, mean.low, mean.high], expected)
    assert (mean.diverged, diverged.diverged, diverged.y.tolist()) == (False, True, [0.1, 0.1])
    # The mean of the totals would fall back to 1,600 in the last round.
    assert figures["Global accuracy against bytes"].lines[0].x.tolist() == [2200, 4400, 6600, 7000]


def test_simulated_time_is_summed_and_never_shares_an_axis_with_the_clock(run):
    simulated = run(None, 0.5, 0.6, each={"seconds": lambda round_: round_, "joules": 2})
    alone = charts({"a": [simulated]})
    mixed = charts({"a": [simulated], "b": [run(0.5, 0.6)]})
    assert alone["Global accuracy against simulated time"].lines[0].x.tolist() == [3, 6]
    assert alone["Global accuracy against energy"].lines[0].x.tolist() == [4, 6]
    assert "Global accuracy against wall-clock time" not in alone
    assert [line.label for line in mixed["Global accuracy against simulated time"].lines] == ["a"]
    assert [line.x[-1] for line in mixed["Global accuracy against wall-clock time"].lines] == pytest.approx([2.3, 2.2])


def test_every_kind_of_metric_finds_its_figure(run):
    sections = {
        "Scores": {"forgetting": "Scores by class", "global_recall_1": "Global recall by class"},
        "Privacy": {"epsilon": "Epsilon", "clip_bound": "Clip bound"},
        "Fairness": {
            "global_equal_opportunity_gap": "Equal opportunity",
            "personal_statistical_parity_difference": "Statistical parity",
            "global_worst_group_accuracy": "Worst group's accuracy",
            "global_group_1_accuracy": "Global accuracy by group",
        },
        "Attack": {"global_backdoor_success": "Backdoor success"},
        "Traffic and training": {
            "bytes_edge": "Sent by kind of link",
            "dropouts": "Clients a round",
            "client_drift": "Client drift",
            "never_heard_of": "Never heard of",
        },
    }
    each = {name: lambda round_: round_ / 4 for titles in sections.values() for name in titles}
    study = Comparison(
        {"a": [run(0.5, 0.6, each=each | {"layer": 3, "remark": "text", "nothing": None})]}, "test", None, None
    )
    gallery = Figures(study, study.groups)
    for section, titles in sections.items():
        lines = {chart.title: chart.lines for chart in gallery.sections[section]}
        for name, title in titles.items():
            assert lines[title][0].y.tolist() == ([0, 0.25, 0.75] if name == "bytes_edge" else [0.25, 0.5])
    assert gallery.steady == {"layer": 3, "replies": 4}
    figures = charts({"a": [study.traces[0].run]})
    assert figures["Global recall by class"].lines[0].label == "dog"
    assert figures["Global accuracy against epsilon"].lines[0].x.tolist() == [0.25, 0.5]


def test_the_spread_is_of_the_clients_that_trained_and_have_examples(run):
    everyone = run(0.5)
    held_out = run(0.5, summary={"held_out_clients": 2})
    figures = charts({"a": [everyone], "b": [held_out]})
    assert [line.y[::2].tolist() for line in figures["Spread over clients"].lines] == [[0.4, 0.5, 0.54], [0.4, 0.54]]
    assert figures["Partition"].counts.tolist() == everyone.clients["label_counts"]
    other = run(0.5, clients={"label_counts": [[1, 1]] * 4})
    assert {"Partition of a", "Partition of c"} <= set(charts({"a": [everyone], "c": [other]}))


def test_regression_ranks_by_loss_and_is_not_in_percent(run):
    def regression(loss):
        scores = {"global_loss": loss, "global_absolute_error": 2.0}
        clients = {"test": {"loss": [1, 3, 2, None]}}
        return run(None, status="finished", each=scores, summary={"test": scores}, clients=clients)

    groups = {"worse": [regression(250.0)], "better": [regression(12.5)]}
    assert [group.label for group in Comparison(groups, "test", None, None).ranking] == ["better", "worse"]
    assert "%" not in formats.to_markdown(table(groups))
    figures = charts(groups)
    assert figures["Global absolute error"].y.unit == 1
    assert figures["Spread over clients"].lines[0].y[::2].tolist() == [3, 2, 1]


def test_a_long_run_is_thinned_without_losing_a_spike_or_its_ends(run):
    long = run(0.5)
    rows = ({"round": round_, "train_loss": 9 if round_ == 54_321 else 1 / round_} for round_ in range(1, 100_001))
    (long.path / "metrics.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (line,) = charts({"a": [long]})["Loss"].lines
    assert len(line.x) == 400
    assert (line.x[0], line.y[0], line.x[-1], line.y[-1], line.high.max()) == (1, 1, 100_000, 1e-5, 9)


def test_a_seed_that_explodes_does_not_flatten_the_others(run):
    exploding = run(0.5, 0.5, 0.5, status="diverged", each={"train_loss": lambda round_: [1, 1e38, None][round_ - 1]})
    texts = texts_of(charts({"a": [run(0.5, 0.5, 0.5)], "b": [exploding]})["Training loss"])
    assert "diverged" in texts
    assert max(float(text) for text in texts if text[0].isdigit()) == 3
    assert not [text for text in texts if "e3" in text or "e+" in text]


def test_a_users_matplotlib_settings_change_nothing(run):
    chart = charts({"a": [run(0.5)]})["Accuracy"]
    with matplotlib.rc_context({"text.usetex": True, "axes.facecolor": "black"}):
        drawn = draw(chart, "a")
        assert matplotlib.rcParams["text.usetex"]
    assert drawn == draw(chart, "a")


# Pages.


@pytest.fixture(scope="module")
def hostile_page(tmp_path_factory):
    """A comparison in which every text that a user can choose is an attempt at markup."""
    root = tmp_path_factory.mktemp("hostile")
    clients = {"names": ["<i>a</i>", "$x^$", "</text>\x00", "é" * 99], "labels": ["<b>", r"$\no$"]}
    groups = {
        label: [
            make_run(
                root / str(index),
                [0.3, 0.5 + index / 20],
                each={"../<u>$^$": lambda round_: round_, "global_loss": None, "train_loss": None},
                config={"data": {"name": "file", "path": f"/{label}.csv"}, "model": {"name": SCRIPT}},
                summary={"notes": [label]},
                clients=clients,
            )
        ]
        for index, label in enumerate([*HOSTILE, "W" * 300])
    }
    write_report(groups, root / "out", title=SCRIPT, notes=["<em>note</em>"])
    return root / "out"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    found = [
        next(filter(None, map(shutil.which, names)), None)
        for names in (("chromium", "google-chrome"), ("chromedriver",))
    ]
    if not all(found):
        (pytest.fail if os.environ.get("REQUIRE_BROWSER") else pytest.skip)("PATH has no chromium and chromedriver")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = found[0]
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    flags = ["headless", "no-first-run", f"user-data-dir={tmp_path_factory.mktemp('profile')}"]
    flags += [f"disable-{what}" for what in ("gpu", "quic", "background-networking", "component-update", "sync")]
    flags += ["host-resolver-rules=MAP * ~NOTFOUND"] + ["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    for flag in flags:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(found[1])) as driver:
        yield driver


def visit(browser, folder, width):
    metrics = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    browser.get("about:blank")
    for log in ("browser", "performance"):
        browser.get_log(log)
    browser.get((folder / "report.html").as_uri())
    return lambda selector, value: browser.execute_script(
        f"return [...document.querySelectorAll(arguments[0])].map(each => {value})", selector
    )


@pytest.mark.slow
def test_a_browser_loads_the_page_alone_and_shows_hostile_text_as_text(browser, hostile_page):
    each = visit(browser, hostile_page, 1280)
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    urls = [event["params"]["request"]["url"] for event in events if event["method"] == "Network.requestWillBeSent"]
    assert [url for url in urls if not url.startswith(("data:", "chrome"))] == [(hostile_page / "report.html").as_uri()]
    assert browser.get_log("browser") == []

    assert each("script, img, b, i, u, em, [onerror]", "each.outerHTML") == []
    assert each("title, h1", "each.textContent") == [SCRIPT, SCRIPT]
    assert each("[aria-label=Results] tbody th", "each.textContent") == [*HOSTILE, "W" * 300]
    assert each(".notes li", "each.textContent")[: 1 + len(HOSTILE)] == ["<em>note</em>", *HOSTILE]
    in_figures = {*map(str.strip, HOSTILE), "<i>a</i>", "$x^$", "</text>\ufffd", "<b>", r"$\no$", "../<u>$^$"}
    assert in_figures <= {text.strip() for text in each("svg text", "each.textContent")}
    ids = each("[id]", "each.id")
    assert len(ids) == len(set(ids)) > 0


@pytest.mark.slow
@pytest.mark.parametrize("width", [320, 1280])
def test_figures_have_size_and_nothing_overflows(browser, hostile_page, width):
    each = visit(browser, hostile_page, width)
    assert each("html", "each.scrollWidth <= each.clientWidth") == [True]
    boxes = each("figure svg", "each.getBoundingClientRect().toJSON()")
    assert len(boxes) == len(list(hostile_page.glob("figures/*.pdf"))) >= 8
    assert all(box["width"] > 260 and box["height"] > 150 and box["right"] <= width for box in boxes)
    outside = "(a => b => a.left < b.left - 1 || a.right > b.right + 1 || a.top < b.top - 1 || a.bottom > b.bottom + 1)"
    cut = f"{outside}(each.getBoundingClientRect())(each.closest('svg').getBoundingClientRect()) && each.textContent"
    assert not any(each("svg text", cut))


@pytest.mark.slow
def test_every_link_is_a_file_beside_the_page(hostile_page):
    links = re.findall(r'<a href="([^"]*)"', (hostile_page / "report.html").read_text("utf-8"))
    files = {path.relative_to(hostile_page).as_posix() for path in hostile_page.rglob("*.*")}
    assert files == {*links, "report.html"} >= {"table.csv", "table.md", "table.tex", "figures/u.pdf"}
    assert (hostile_page / "figures/partition.png").read_bytes().startswith(b"\x89PNG")
    pdf = (hostile_page / "figures/partition.pdf").read_bytes()
    assert pdf.startswith(b"%PDF")
    assert b"/FontFile2" in pdf


def test_a_sweep_lists_all_draws_a_few_and_shows_only_the_winners_test_score(run, tmp_path, drawn):
    def member(index):
        secret = 0.777 if index == 9 else 0.123
        test = {"summary": {"test": {"global_accuracy": secret}, "accuracy": secret}}
        return run(0.5 + index / 100, split="validation", clients={"test": {"accuracy": [secret] * 4}}, **test)

    groups = {f"rate={index}": [member(index)] for index in range(10)}
    groups["watched on test"] = [run(0.123, summary={"validation": {"global_accuracy": 0.585}})]
    settings = {label: {"algorithm.learning_rate": 10.0**-index} for index, label in enumerate(groups)}
    write_report(groups, tmp_path, title="", split="validation", best="rate=9", settings=settings)

    page = (tmp_path / "report.html").read_text("utf-8")
    assert "77.7%" in page
    assert all(label in page for label in groups)
    for text in (page, *((tmp_path / f"table.{kind}").read_text("utf-8") for kind in ("csv", "md", "tex"))):
        assert not re.search(r"12\.3|0\.123|0\.877", text)
    trials = drawn[0]
    curves = [chart for chart in drawn if hasattr(chart, "lines")]
    assert [trial.mean for trial in trials.trials if trial.best] == [0.59]
    assert len(trials.trials) == 11
    assert {line.label for chart in curves for line in chart.lines} == {"watched on test", *list(groups)[6:10]}
    assert not any(np.isclose(line.y[:, None], [0.123, 0.877]).any() for chart in curves for line in chart.lines)


def test_a_sweeps_keys_are_drawn_as_numbers_or_names_with_its_failures(run):
    groups = {"a": [run(0.5)], "b": [run(0.7)], "c": [run(0.1, status="diverged")]}
    settings = {label: {"rate": 100.0**-index, "hidden": [8] * (index + 1)} for index, label in enumerate(groups)}
    rate, hidden = map(texts_of, trials_of(Comparison(groups, "test", None, None), settings, "b"))
    assert {"0.0001", "0.01", "1", "best", "a seed diverged"} <= set(rate)
    assert {"8", "8,8", "8,8,8"} <= set(hidden)


@pytest.mark.parametrize(
    ("curve", "status", "expected"),
    [
        ([0.5], "finished", ["Finished after 1 round.", "<dd>50.0%</dd>", "<dd>400 B</dd>"]),
        ([0.5, 0.25], "diverged", ["Diverged after 2 rounds.", "did not finish", "<td>25.0</td>"]),
        ([0.5, None, None], "interrupted", ["Interrupted after 3 rounds.", "did not finish", "<td>50.0</td>"]),
        ([], "interrupted", ["Interrupted after 0 rounds."]),
    ],
)
def test_a_lone_run_has_a_page_however_it_ended(run, tmp_path, drawn, curve, status, expected):
    write_report({"a": [run(*curve, status=status)]}, tmp_path, title="")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert [text for text in [*expected, "name = &#34;fedavg&#34;"] if text not in page] == []
    assert bool(drawn) == bool(curve)
    assert not list(tmp_path.glob("table.*"))


def test_the_page_warns_of_what_does_not_compare(run, tmp_path, drawn):
    write_report({"a": [run(0.5), run(0.5)], "b": [run(0.5, split="validation")]}, tmp_path, title="")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "scored on different data (test or validation)" in page
    assert "Some runs of a have the same seed" in page
    assert "different data sets" not in page
    write_report({"a": [run(0.5)], "b": [run(0.5, config={"data": {"name": "mnist"}})]}, tmp_path, title="")
    assert "different data sets" in (tmp_path / "report.html").read_text("utf-8")
    write_report({label: [run(0.5, summary={"data_sha256": label})] for label in "ab"}, tmp_path, title="")
    assert "had different examples" in (tmp_path / "report.html").read_text("utf-8")


def test_a_metric_of_some_runs_gets_no_figure_while_it_is_zero(run):
    figures = charts({"a": [run(0.5, 0.6, each={"failures": 0, "layer": 3})], "b": [run(0.5, 0.6)]})
    assert "Layer" in figures
    assert "Failures" not in figures


def test_a_new_page_removes_only_the_files_of_the_old_one(run, tmp_path, drawn):
    write_report({"a": [run(0.5)], "b": [run(0.6)]}, tmp_path / "out", title="")
    (own := tmp_path / "out/figures/mine.png").touch()
    write_report({"a": [run(status="interrupted")]}, tmp_path / "out", title="")
    assert set((tmp_path / "out").rglob("*.*")) == {own, tmp_path / "out/report.html"}
    assert file_name("../A b", taken={"a-b"}) == "a-b-2"


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("had_a_report", [False, True])
@pytest.mark.parametrize("name", ["table.tex", "table.csv", "report.html", "figures/global-accuracy.pdf"])
def test_a_users_file_is_never_overwritten(run, tmp_path, drawn, name, had_a_report):
    arguments = "report", run(0.5).path, run(0.6, config={"algorithm": {"name": "moon"}}).path, "--out", tmp_path / "a"
    (tmp_path / "a/figures").mkdir(parents=True)
    if had_a_report:
        cli(*arguments)
        cli(*arguments, "--target", 0.4)
    with (tmp_path / "a" / name).open("a") as file:
        file.write("A week's work.")
    before = contents(tmp_path / "a")
    assert f"{name} is not as a report left it" in cli(*arguments, status=2).stderr
    assert contents(tmp_path / "a") == before


def test_an_edited_file_that_the_new_page_lacks_stays(tmp_path):
    write_files(tmp_path, "old", {"table.md": b"ours", "table.csv": b"ours"})
    (tmp_path / "table.md").write_text("theirs")
    write_files(tmp_path, "new", {})
    assert contents(tmp_path).keys() == {"report.html", "table.md"}


def test_a_page_without_hashes_is_set_aside_with_its_files(run, tmp_path, drawn):
    groups = {"a": [run(0.5)], "b": [run(0.6)]}
    out = tmp_path / "out"
    write_report(groups, out, title="")
    (out / "report.html").write_bytes((out / "report.html").read_bytes().partition(b"<!-- sha256")[0])
    (out / "table.tex").write_text("A week's work.")
    before = contents(out)
    write_report(groups, out, title="")
    assert contents(out / "earlier-report") == before
    assert "booktabs" in (out / "table.tex").read_text()


def test_a_failed_write_leaves_the_old_report(tmp_path):
    write_files(tmp_path, "old", {"table.csv": b"old"})
    (tmp_path / "figures").touch()
    before = contents(tmp_path)
    with pytest.raises(OSError, match="figures"):
        write_files(tmp_path, "new", {"table.csv": b"new", "figures/a.png": b""})
    assert contents(tmp_path) == before


@pytest.mark.parametrize("out", ["federation.png", "."])
def test_inspect_overwrites_no_picture(tmp_path, out):
    (tmp_path / "federation.png").write_text("mine")
    assert "never overwritten" in cli("inspect", "--out", tmp_path / out, status=2).stderr
    assert contents(tmp_path) == {"federation.png": b"mine"}


def test_a_runs_own_report_loads_neither_jax_nor_pandas(run):
    script = """
import sys
from fedjax_lib.experiment import report, results
report.write_report({"a": [results.Run(sys.argv[1])]}, sys.argv[1], title="")
assert not {"jax", "pandas"} & set(sys.modules)
"""
    path = run(None, status="interrupted", each={"bytes_down": None, "bytes_up": None}).path
    subprocess.run([sys.executable, "-P", "-c", script, path], check=True)
    assert (path / "figures/loss.png").is_file()
