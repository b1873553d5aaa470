"""What a column is taken for: names in any spelling, ids, dates, amounts and codes."""

import string

import numpy as np
import pandas as pd
import pytest

import fedjax_lib as fj
from fedjax_lib import datasets

ROWS = 200
NUMBERS = np.arange(ROWS)
SORTED = NUMBERS * 2 // ROWS
SHUFFLED = np.random.default_rng(1).permutation(SORTED)
DAYS = pd.Timestamp("2021-03-01") + pd.to_timedelta(np.random.default_rng(2).integers(40, size=ROWS) * 9, "D")


def rng():
    return np.random.default_rng(0)


def read(name, values, label=SHUFFLED, sites=None, **options):
    frame = {name: values, "noise": np.random.default_rng(3).normal(size=len(values)), "label": label[: len(values)]}
    if sites is not None:
        return datasets.from_frame(pd.DataFrame(frame | {"site": sites}), client="site", **options)
    return datasets.from_frame(pd.DataFrame(frame), **options)


def width(name, values, **options):
    return len(read(name, values, **options).encoding.columns().get(name, ()))


@pytest.mark.parametrize(
    ("usual", "other"),
    [
        ("St Mary", "st  mary"),
        ("St Mary", "St. Mary"),
        ("St Mary", "ST_MARY"),
        ("St Mary", "St\xa0Mary\u200b"),
        ("Y", "y"),
        ("ill", "ill."),
        ("ill", "\uff49\uff4c\uff4c"),
        ("12", "12.0"),
        ("2.5", "2.50"),
        ("1200", "1.2E+03"),
        ("<=50K", "<= 50k"),
    ],
)
def test_one_thing_in_two_spellings(usual, other):
    def source(names):
        frame = dict.fromkeys(["site", "kind", "group", "label"], names)
        return datasets.from_frame(frame, client="site", sensitive="group", categorical="kind,group,label")

    names = [usual, other, usual, "else", "else"]
    messy = source(names)
    clean = source([usual] * 3 + ["else"] * 2)
    np.testing.assert_equal(messy.train, clean.train)
    assert (messy.encoding, messy.client_names) == (clean.encoding, clean.client_names)
    np.testing.assert_array_equal(clean.encoding.transform({"kind": names, "group": names}), clean.train["x"])
    arrays = datasets.from_arrays(np.arange(5.0), names, names)
    assert arrays.class_names == arrays.client_names == clean.class_names


@pytest.mark.parametrize(
    "names",
    [
        ["A+", "A-", "A"],
        ["1-2", "12", "1.2"],
        ["AA", "Aa", "aa"],
        ["+", "-"],
        ["none", "mild", "severe"],
        ["EU", "NA", "AS"],
        list(string.ascii_letters),
    ],
)
def test_names_that_are_close_and_distinct(names):
    assert set(datasets.from_arrays(np.zeros(2 * len(names)), names * 2).class_names) == set(names)


def test_leading_zeros_tell_clients_apart_and_no_categories():
    codes = ["07", "7", "07", "8"]
    source = datasets.from_frame({"site": codes, "zip": codes, "label": [0, 1, 0, 1]}, client="site", categorical="zip")
    assert (source.client_names, source.train["x"][:, 0].tolist()) == (("07", "7", "8"), [1, 1, 1, 0])
    np.testing.assert_array_equal(source.encoding.transform({"zip": codes}), source.train["x"])


def test_words_for_the_same_two_opposites():
    source = datasets.from_frame({"sex": ["F", "female", "F", "M", "Male", "M"], "label": [1, 1, "yes", 0, 0, "No"]})
    assert (source.train["x"][:, 0].tolist(), source.train["y"].tolist()) == ([1, 1, 1, 0, 0, 0], [1, 1, 1, 0, 0, 0])


def test_a_column_can_be_taken_as_written():
    source = datasets.from_frame({"allele": ["a", "A", "b"], "label": ["?", "x", "x"]}, verbatim="allele,label")
    assert (source.train["x"].shape, source.class_names) == ((3, 3), ("?", "x"))


def test_markers_of_a_missing_category_are_one():
    source = read("ward", ["a", "b", "NA", "?", None, "n/a"], label=NUMBERS % 2)
    assert source.encoding.inputs["columns"][0]["categories"] == ["", "a", "b"]
    np.testing.assert_array_equal(source.encoding.transform({"ward": "null", "noise": 0})[0, :3], [1, 0, 0])


@pytest.mark.parametrize(
    "clients",
    [["a", "b", np.nan], ["a", "b", None], np.array([1, 2, np.nan]), pd.Series(["a", "b", pd.NA]), ["a", "b", "nan"]],
)
def test_a_missing_client_of_arrays(clients):
    with pytest.raises(fj.UsageError, match="client at index 2"):
        datasets.from_arrays(np.arange(3.0), [0, 1, 0], clients)


@pytest.mark.parametrize("ids", [(b"k", b"k\0"), (b"\xf1\x02", b"\xf2\x02"), (b"k", b"K")])
def test_clients_that_are_bytes(ids):
    assert len(datasets.from_arrays(np.arange(2.0), [0, 1], ids).client_names) == 2
    assert datasets.from_arrays(np.arange(2.0), ids, verbatim="label").classes == 2
    assert len(datasets.from_frame({"a": [1, 2], "label": [0, 1], "site": list(ids)}, client="site").client_names) == 2


@pytest.mark.parametrize("label", [SORTED, SHUFFLED], ids=["sorted", "shuffled"])
@pytest.mark.parametrize(
    "values",
    [
        NUMBERS + 1,
        NUMBERS[::-1] * 10.0,
        rng().permutation(ROWS) + 5000,
        rng().permutation(3 * ROWS)[:ROWS],
        100_000 + np.cumsum(rng().integers(1, 900, ROWS)),
        rng().integers(10**7, 10**8, ROWS),
        [f"{each:06}" for each in NUMBERS],
        [f"P-{each}" for each in NUMBERS],
        np.where(NUMBERS == 7, np.nan, NUMBERS),
        np.where(NUMBERS == 7, 6, NUMBERS),
        NUMBERS + 2**60,
        rng().permutation(9000)[:ROWS] + 100_000 + 400_000 * SORTED,
    ],
)
def test_an_id_under_any_name_is_left_out(values, label):
    assert width("q", values, label=label) == 0


@pytest.mark.parametrize("values", [NUMBERS % 50 + 1, NUMBERS % 50 + 1001, [f"V{each % 50}" for each in NUMBERS]])
def test_an_id_that_starts_again_with_each_client(values):
    assert width("q", values, sites=NUMBERS // 50) == 0


def test_an_id_that_recurs():
    assert width("PatientId", rng().integers(60, size=ROWS)) == width("q", NUMBERS // 4 + 1, label=SORTED) == 0
    assert width("ward_id", rng().integers(4, size=ROWS)) == 4


@pytest.mark.parametrize("label", [SORTED, SHUFFLED], ids=["sorted", "shuffled"])
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("air quality index", rng().integers(500, size=ROWS)),
        ("index of hardship", rng().integers(5000, size=ROWS)),
        ("q", rng().lognormal(11, 1, ROWS).round()),
        ("income", np.sort(rng().lognormal(11, 1, ROWS).round())),
        ("month", NUMBERS // 4 % 12 + 1),
        ("q", rng().normal(250_000, 40_000, ROWS).round()),
        ("q", np.sort(rng().integers(18, 90, ROWS))),
        ("q", NUMBERS + 0.5),
        ("price", rng().integers(200_000, 900_000, ROWS)),
        ("ID", rng().normal(size=ROWS)),
    ],
)
def test_a_measurement_is_kept(name, values, label):
    assert width(name, values, label=label) == 1


def test_years_within_each_client_are_kept_and_so_is_an_id_that_is_asked_for():
    assert width("q", NUMBERS % 50 + 1970, sites=NUMBERS // 50) == width("q", NUMBERS, features="q") == 1


FORMS = """%Y-%m-%d|%d/%m/%Y|%m/%d/%y|%d.%m.%Y|%Y/%m/%d|%d %b %Y|%d-%b-%y|%B %d, %Y|%d%b%Y|%Y%m%d|%Y-%m|%b %Y
|%Y-%m-%dT%H:%M:%S+01:00|%m/%d/%Y %I:%M %p|%a, %d %b %Y %H:%M:%S GMT|%a %b %d %H:%M:%S %Y|%Y年%m月%d日"""


@pytest.mark.parametrize(
    ("name", "values"),
    [
        *(("q", DAYS.strftime(form.strip())) for form in FORMS.split("|")),
        ("q", DAYS),
        ("q", DAYS.date),
        ("q", DAYS.tz_localize("UTC")),
        ("q", DAYS.to_period("M")),
        ("q", pd.Categorical(DAYS)),
        ("VisitDate", (DAYS - pd.Timestamp("1899-12-30")).days),
        ("created_at", (DAYS - pd.Timestamp(0)).total_seconds()),
    ],
)
def test_dates_are_left_out_in_any_form(name, values):
    source = read(name, values)
    assert list(source.encoding.columns()) == ["noise"]
    assert "holds dates" in source.notes[0]


def test_categories_of_a_frame_stay_categories(tmp_path):
    frame = pd.DataFrame(
        {"ward": pd.Categorical([1, 2, 30, 2]), "band": pd.cut([1, 5, 9, 9], 2), "label": [0, 1, 0, 1]}
    )
    frame[["ward", "label"]].to_parquet(tmp_path / "a.parquet")
    assert datasets.from_frame(frame).encoding.columns() == {"ward": range(3), "band": range(3, 5)}
    source = datasets.from_path(tmp_path / "a.parquet")
    np.testing.assert_array_equal(source.encoding.transform({"ward": [30.0]}), [[0, 0, 1]])


@pytest.mark.parametrize("form", ["{} kg", "{}kg", "{} mg/dL", "{} °C", "USD {}", "{} €", "{} widgets", "{} kg/m²"])
def test_amounts_with_a_unit(form):
    values = rng().normal(70, 9, ROWS).round(1)
    source = read("q", [form.format(value) for value in values])
    np.testing.assert_array_equal(source.train["x"], read("q", values).train["x"])
    for cell in (form.format(values[0]), values[0]):
        assert source.encoding.transform({"q": cell, "noise": 0})[0, 0] == source.train["x"][0, 0]
    with pytest.raises(fj.UsageError, match="'150 lb' has another unit than the training rows"):
        source.encoding.transform({"q": "150 lb", "noise": 0})


def test_a_unit_in_several_spellings_or_left_off():
    np.testing.assert_array_equal(
        *(read("q", each).train["x"] for each in (["7 kg", "8KG", "9 kgs", "6"], [7, 8, 9, 6]))
    )


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["72 kg", "80 kg", "150 lb", "60 kg"], "'150 lb' has another unit"),
        (["5%", "7%", "0.06", "9%"], "'0.06' has another unit"),
        ([*map(str, range(60, 99)), "7O", "8O"], "'7O' is not a number"),
        ([*map(str, range(60, 99)), "<5", "<5", "<5"], "'<5' is not a number"),
    ],
)
def test_amounts_that_could_be_read_two_ways(cells, message):
    with pytest.raises(fj.UsageError, match=message):
        read("q", cells)


@pytest.mark.parametrize(
    "codes",
    [
        ["250.01", "401", "428", "414", "V57", "E888"],
        ["2", "3", "4", "5more"],
        ["1", "2", "3", "4A", "4B"],
        ["1A", "2B", "3G", "4L"],
        ["1st", "2nd", "3rd"],
        ["30 days", "60 days", "never"],
        ["1 Low", "2 High"],
    ],
)
def test_a_column_of_mixed_codes(codes):
    source = read("q", np.resize(codes, ROWS))
    assert source.encoding.inputs["columns"][0]["categories"] == sorted(codes)


def test_heights_in_inches_are_amounts():
    source = datasets.from_frame({"height": ['72"', '60.5"', "65 in", '70"'], "label": [0, 1, 0, 1]})
    assert source.encoding.inputs["columns"][0]["mean"] == 66.875
