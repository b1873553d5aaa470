"""Tables as people save them."""

import gzip
import json
import re

import numpy as np
import pandas as pd
import pytest

import fedjax_lib as fj
from fedjax_lib import datasets
from fedjax_lib.datasets import records
from fedjax_lib.datasets.readers import sheet

CLEAN = """site,age,income,town,outcome
007,30,1250.5,Zürich,yes
7,40,,Orléans,no
NA,50,-3.25,"Paris, TX",no
7,60,12000.75,Zürich,yes
"""
EUROPEAN = """site;age;income;town;outcome
007;30;1.250,5;Zürich;yes
7;40;n/a;Orléans;no
NA;50;-3,25;Paris, TX;no
7;60;12 000,75;Zürich;yes
"""
VARIANTS = {
    "semicolons and decimal commas": EUROPEAN.encode(),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "tabs": CLEAN.replace(",", "\t").replace("\t TX", ", TX").encode(),
    "title": f"Survey, by outcome\nExported today,,,,\n\n{CLEAN}".encode(),
    "blank rows": CLEAN.replace("\n", "\n\n,,,,\n  \n").encode(),
    "spaces": CLEAN.replace(",", " , ").replace(" ,  TX", ", TX").replace('" ,', '",').encode(),
    "capitals": CLEAN.replace("site", "SITE").replace("outcome", " Outcome").encode(),
    "trailing commas": CLEAN.replace("\n", ",\n").encode(),
    "thousands": CLEAN.replace("1250.5", '"1,250.5"').encode(),
    "loose accents": CLEAN.replace("ü", "u\u0308", 1).encode(),
    "totals and a footnote": f"{CLEAN}Total,180,13248,,\nSource: our survey\n".encode(),
    "two exports in one": CLEAN.replace("NA,", CLEAN.partition("\n")[0] + "\nNA,").encode(),
    "a column twice": "".join(f"{line},{line.split(',')[1]}\n" for line in CLEAN.splitlines()).encode(),
    "accountants' minus": CLEAN.replace("-3.25", "(3.25)").encode(),
    "a delimiter's hint": f"sep=;\n{EUROPEAN}".encode(),
    "a title that names the label": f"Survey, outcome\n{EUROPEAN}".encode(),
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (path := tmp_path / "data.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return datasets.from_path(path, **{"label": "outcome", "client": "site", **options})

    return read


def contents(source):
    arrays = [source.train["x"].tolist(), source.train["y"].tolist(), source.train_clients.tolist()]
    return arrays, source.client_names, source.encoding


def standard(values):
    return (values - np.mean(values)) / np.std(values)


def test_the_clean_table(read):
    source = read(CLEAN, sensitive="town")
    numbers = [standard(np.array(column)) for column in ([30, 40, 50, 60], [1250.5, 1250.5, -3.25, 12000.75])]
    np.testing.assert_allclose(source.train["x"], np.c_[*numbers, np.eye(3)[[2, 0, 1, 2]]], atol=1e-6)
    assert (source.class_names, source.train["y"].tolist()) == (("no", "yes"), [1, 0, 0, 1])
    assert (source.client_names, source.train_clients.tolist()) == (("007", "7", "NA"), [0, 1, 2, 1])
    assert source.train["sensitive"].tolist() == [2, 0, 1, 2]
    assert json.loads(source.encoding.to_json())["inputs"]["columns"][2]["categories"][1] == "Paris, TX"
    assert "'income': 1 missing" in source.notes[0]


@pytest.mark.parametrize("variant", VARIANTS)
def test_it_reads_the_same_however_it_was_saved(read, variant):
    assert contents(read(VARIANTS[variant])) == contents(read(CLEAN))


def test_frames_parquet_and_folders_read_the_same(read, tmp_path):
    expected = contents(read(CLEAN))
    frame = pd.read_csv(tmp_path / "data.csv", dtype={"site": str}, keep_default_na=False, na_values=[""])
    frame["town"] = frame["town"].astype("category")
    frame.to_parquet(tmp_path / "data.parquet")
    assert contents(datasets.from_frame(frame, "outcome", "site")) == expected
    assert contents(datasets.from_path(tmp_path / "data.parquet", "outcome", "site")) == expected
    (folder := tmp_path / "sites").mkdir()
    for site, rows in frame.groupby("site"):
        rows[["outcome", "town", "income", "age"] if site == "7" else frame.columns[1:]].to_csv(
            folder / f"{site}.csv", index=False
        )
    (folder / "notes.txt").write_text("Not data")
    source = datasets.from_path(folder, "outcome")
    np.testing.assert_allclose(source.train["x"], np.array(expected[0][0])[[0, 1, 3, 2]], atol=1e-6)
    assert (source.client_names, source.train_clients.tolist()) == (expected[1], [0, 1, 1, 2])
    assert "notes.txt" in source.notes[0]


def test_a_test_file_shares_the_clients_and_the_encoding(read, tmp_path):
    (tmp_path / "test.csv").write_text(
        "Outcome;town;site;income;age\nyes;Oslo;NA;1250,5;45\nno;Zürich;007;;45\n", "utf-8"
    )
    source, alone = read(CLEAN, test=tmp_path / "test.csv"), read(CLEAN)
    assert (source.test_clients.tolist(), source.test["y"].tolist(), source.encoding) == (
        [2, 0],
        [1, 0],
        alone.encoding,
    )
    income = alone.train["x"][0, 1]
    np.testing.assert_allclose(source.test["x"], [[0, income, 0, 0, 0], [0, income, 0, 0, 1]], atol=1e-6)


def test_only_rows_that_are_trained_on_are_fitted():
    rng = np.random.default_rng(0)
    source = datasets.from_frame({"a": rng.lognormal(size=200), "label": rng.lognormal(size=200)})
    data = datasets.federate(source, datasets.iid(5), validation=0.3, test=0.3, held_out=2)
    trained = {field: column[: data.train.offsets[3]] for field, column in data.train.examples.items()}
    np.testing.assert_allclose([[column.mean(), column.std()] for column in trained.values()], [[0, 1]] * 2, atol=1e-5)
    assert data.about.encoding != source.encoding


def test_ids_and_free_text_are_left_out_and_said_to_be():
    rows = np.arange(3000)
    frame = {"row_id": rows, "remark": [f"text {row}" for row in rows], "code": [f"c{row % 300}" for row in rows]}
    source = datasets.from_frame({**frame, "amount": rows, "label": rows % 2})
    assert source.train["x"].shape == (3000, 101)
    assert [note.split("'")[1] for note in source.notes] == ["row_id", "remark", "code"]
    with pytest.raises(fj.UsageError, match="'remark' has 3,000 distinct values"):
        datasets.from_frame({**frame, "label": rows % 2}, features=["remark"])


@pytest.mark.parametrize(
    ("labels", "kind", "classes"),
    [([10, 2, 2, 10], "auto", ("2", "10")), ([1, 2, 3, 3], "regression", None), ([0.5, 1, 2, 3], "auto", None)],
)
def test_what_kind_of_label_it_is(labels, kind, classes):
    assert datasets.from_frame({"a": [1, 2, 3, 5], "label": labels}, kind=kind).class_names == classes


@pytest.mark.parametrize("cell", ["Infinity", "-inf", "+INF", "∞", "#DIV/0!", np.inf])
def test_an_infinite_rate_is_a_missing_one(read, cell):
    if isinstance(cell, str):
        source, clean = read(CLEAN.replace("40,,", f"40,{cell},")), read(CLEAN)
    else:
        source, clean = (datasets.from_frame({"income": [1, x, 4], "label": [0, 1, 0]}) for x in (cell, np.nan))
    np.testing.assert_array_equal(source.train["x"], clean.train["x"])
    assert "Column 'income': 1 infinite values are read as missing." in source.notes


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (",50,", ",fifty,", "line 6, column 'age': 'fifty' is not a number"),
        (",50,", ",1e999,", "line 6, column 'age': '1e999' is infinite"),
        ("-3.25", '"3,25"', "line 6, column 'income': '3,25' does not have the decimal mark '.'"),
        ("-3.25", "$3", "line 6, column 'income': '$3' has another unit"),
        ("NA,", ",", "line 6, column 'site': the empty cell gives no client"),
        ('TX",no', 'TX",', "line 6, column 'outcome': the empty cell gives no label"),
        ('TX",no', 'TX",NA', "line 6, column 'outcome': 'NA' gives no label"),
        ('TX",no', 'TX",?', "line 6, column 'outcome': '?' gives no label"),
        ("NA,", "n/a,", "line 6, column 'site': 'n/a' gives no client"),
        ("NA,", "〃,", "line 6, column 'site': '〃' is a ditto mark"),
        ('"Paris, TX"', "Paris, TX", "line 6 has 6 cells and the header 5"),
        ('TX",no', 'TX"', "line 6 has 4 cells and the header 5, so column 'outcome' has none"),
        ('TX",no', "TX,no", "line 6 has 4 cells"),
        ('TX",no', 'TX","no', "line 6, column 'outcome': a quote opens and never closes"),
        ("town", "Age", "columns 2 and 4 are both called 'Age'"),
        ("outcome", "outcomes", "Did you mean 'outcomes'?"),
    ],
)
def test_a_fault_is_named_with_its_line_and_column(read, old, new, message):
    with pytest.raises(fj.UsageError, match=re.escape(message)):
        read("A title\n" + CLEAN.replace("no\n", "no\n\n", 1).replace(old, new))


def test_thousands_or_decimals_are_not_guessed(read):
    text = "site;amount;outcome\na;1.250;x\na;20;y\n"
    with pytest.raises(fj.UsageError, match=r"line 2, column 'amount': '1\.250' may be thousands"):
        read(text)
    means = [read(text, decimal=mark).encoding.inputs["columns"][0]["mean"] for mark in ".,"]
    assert means == [10.625, 635]


def test_limits_are_enforced_before_reading_or_encoding(read, monkeypatch):
    monkeypatch.setattr(records, "MOST_BYTES", 500)
    with pytest.raises(fj.UsageError, match=r"40 rows and 5 inputs takes .* the limit"):
        datasets.from_frame({"a": list("vwxyz") * 8, "label": [0, 1] * 20})
    monkeypatch.setattr(sheet, "MOST_TEXT_BYTES", 200)
    for content in (b"," * 300, gzip.compress(b"," * 300)):
        with pytest.raises(fj.UsageError, match="the limit"):
            read(content)


@pytest.mark.parametrize("content", [b"", b"site,outcome\n", b"PAR1 and no more", b"PK\x03\x04", bytes(range(256))])
def test_what_is_no_table_is_refused_by_name(read, content):
    with pytest.raises(fj.UsageError, match=r"data\.csv"):
        read(content)


def test_a_row_longer_than_a_cell_may_be(read):
    names = [f"{'a long name ' * 100}{index}" for index in range(120)]
    rows = [["site", "outcome", *names], ["a", "x", *["1"] * 120], ["a", "y", *["2"] * 120]]
    assert read("\n".join(map(",".join, rows))).train["x"].tolist() == [[-1] * 120, [1] * 120]
