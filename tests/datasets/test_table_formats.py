"""Workbooks, JSON Lines, and text whose quotes or header are amiss."""

import datetime
import json

import numpy as np
import openpyxl
import pandas as pd
import pytest
import xlsxwriter

import fedjax_lib as fj
from fedjax_lib import datasets

HEADER = ["site", "dose", "seen", "ward", "label"]
ROWS = [
    ["ab"[row // 6], 1.125 * (row % 5), datetime.date(2024, 1, 1 + row % 3), "xyz"[row % 3], ["ill", "well"][row % 2]]
    for row in range(12)
]
FRAME = pd.DataFrame(ROWS, columns=HEADER)
LINES = FRAME.to_csv(index=False).splitlines()


def assert_is_clean(path, **options):
    source = datasets.from_path(path, client="site", **options)
    clean = datasets.from_frame(FRAME, client="site")
    np.testing.assert_equal(source.train, clean.train)
    np.testing.assert_array_equal(source.train_clients, clean.train_clients)
    np.testing.assert_array_equal(source.encoding.transform(path), clean.train["x"])


def workbook(path, merged=(), **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
    for cells in merged:
        sheet.merge_cells(cells)
    book.save(path)
    return path


def test_a_workbook_as_people_keep_one(tmp_path):
    above = [["Visits by label"], [], ["site", "Care", None, None, "label"], HEADER]
    below = [[], ["Total", 27], ["Source: our wards"]]
    path = workbook(
        tmp_path / "a.xlsx",
        merged=["A1:E1", "A3:A4", "B3:D3", "E3:E4", "A5:A10", "A11:A16"],
        notes=[["Exported today"]],
        codebook=[["column", "meaning"], ["label", "Ill or well"], ["dose", "In mg"]],
        hidden=[HEADER, *ROWS],
        visits=[*above, [*ROWS[0], None, "checked twice"], *ROWS[1:], *below],
    )
    assert_is_clean(path)


def test_a_workbook_s_sheets_are_clients_or_splits(tmp_path):
    first = [HEADER, *ROWS[:6]]
    second = [["Title"], HEADER, *ROWS[6:]]
    assert datasets.from_path(workbook(tmp_path / "a.xlsx", east=first, west=second)).client_names == ("east", "west")
    assert datasets.from_path(tmp_path / "a.xlsx", sheet="West").size == 6
    source = datasets.from_path(workbook(tmp_path / "b.xlsx", Test=first, Training=second))
    assert (source.size, len(source.test["y"]), source.client_names) == (6, 6, None)
    with pytest.raises(fj.UsageError, match="sheet 'more' has no header"):
        datasets.from_path(workbook(tmp_path / "c.xlsx", east=first, more=ROWS))


def test_a_sheet_that_is_a_copy_is_no_second_client(tmp_path):
    rows = [["dose", "label"], *([row + 0.5, row % 2] for row in range(20))]
    with pytest.raises(fj.UsageError, match="sheet 'cleaned' repeats the rows of"):
        datasets.from_path(workbook(tmp_path / "a.xlsx", raw=rows, cleaned=rows[:-2]))


@pytest.mark.parametrize("is_computed", [True, False])
def test_formulas(tmp_path, is_computed):
    with xlsxwriter.Workbook(path := tmp_path / "a.xlsx", {"default_date_format": "dd/mm/yy"}) as book:
        sheet = book.add_worksheet()
        for index, row in enumerate([HEADER, *ROWS]):
            sheet.write_row(index, 0, row)
            if index:
                sheet.write_formula(index, 1, f"={row[1]}*1", value=row[1] if is_computed else 0)
    if is_computed:
        assert_is_clean(path)
        return
    for each in (path, workbook(tmp_path / "b.xlsx", a=[HEADER, *([row[0], "=1+1", *row[2:]] for row in ROWS)])):
        with pytest.raises(fj.UsageError, match="row 2, column 'dose': a formula was never computed"):
            datasets.from_path(each)
        assert datasets.from_path(each, features="ward").size == 12


def test_a_cell_at_the_far_end_of_a_sheet_is_refused_before_room_is_made(tmp_path):
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["XFD1000000"] = "label"
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(fj.UsageError, match="up to cell XFD1000000"):
        datasets.from_path(tmp_path / "a.xlsx")


@pytest.mark.parametrize("name", ["a.jsonl", "a.ndjson.gz", "lines.json", "list.json"])
def test_json_lines(tmp_path, name):
    FRAME.to_json(tmp_path / name, orient="records", lines=name != "list.json", date_format="iso")
    assert_is_clean(tmp_path / name)


def test_json_lines_with_inner_objects_gaps_and_mixed_types(tmp_path):
    rows = [{"a": {"b": 1}, "tags": [1], "label": 0}, {"Label": "1", "a": {"b": "3"}}, {"label": 1.0, "a": {"b": None}}]
    (path := tmp_path / "a.jsonl").write_text("\n\n".join(map(json.dumps, rows)))
    source = datasets.from_path(path)
    assert (list(source.encoding.columns()), source.train["y"].tolist()) == (["a.b"], [0, 1, 1])
    np.testing.assert_allclose(source.train["x"][:, 0], [-(1.5**0.5), 1.5**0.5, 0], atol=1e-6)
    path.write_text('{"label": 0}\n\n{"label": 1,}\n')
    with pytest.raises(fj.UsageError, match="line 3 is not valid JSON"):
        datasets.from_path(path)


def with_cells(path, cells):
    rows = [line.split(",") for line in LINES]
    for (row, column), cell in cells.items():
        rows[row][column] = cell
    path.write_text("\n".join(map(",".join, rows)))
    return path


@pytest.mark.parametrize("column", range(5))
@pytest.mark.parametrize("marks", [('"', '"'), ('"big', 'small"'), ('"big', '"a, b"'), ('"', "x")])
@pytest.mark.parametrize("last", [3, 7])
def test_a_stray_quote_swallows_no_rows(tmp_path, column, marks, last):
    with pytest.raises(fj.UsageError, match=r"line 3.* quote"):
        datasets.from_path(with_cells(tmp_path / "a.csv", {(2, column): marks[0], (last, column): marks[1]}))


def test_a_value_may_have_line_breaks_commas_and_quotes(tmp_path):
    texts = [f'Fine, "so far"\nand then, {row}\n\nwell, no' for row in range(12)]
    pd.DataFrame({"remark": texts, "label": FRAME["label"]}).to_csv(tmp_path / "a.csv", index=False)
    assert datasets.from_path(tmp_path / "a.csv", categorical="remark").size == 12
    assert datasets.from_path(with_cells(tmp_path / "b.csv", {(2, 3): '5" disk', (5, 3): '3" disk'})).size == 12


@pytest.mark.parametrize("label", ["ill", "well", "label", "0.0"])
def test_a_file_without_a_header(tmp_path, label):
    (path := tmp_path / "a.data").write_text("\n".join(LINES[1:]))
    with pytest.raises(fj.UsageError, match="has no header"):
        datasets.from_path(path, label)
    assert_is_clean(path, columns=HEADER)


@pytest.mark.parametrize("header", [["0", "1", "2"], ["2019", "2020", "2021"], ["450.5", "460.5", "y"]])
def test_a_header_of_numbers(tmp_path, header):
    pd.DataFrame([[row + 0.5, row + 0.25, row % 2] for row in range(9)]).to_csv(
        tmp_path / "a.csv", header=header, index=False
    )
    assert datasets.from_path(tmp_path / "a.csv", header[-1]).train["x"].shape == (9, 2)


def test_two_columns_of_one_name_matter_only_if_they_are_used(tmp_path):
    FRAME.to_csv(tmp_path / "a.csv", header=["site", "dose", "ward", "Ward", "label"], index=False)
    assert datasets.from_path(tmp_path / "a.csv", features="dose").train["x"].shape == (12, 1)


def test_a_header_longer_than_the_opening_of_its_file(tmp_path):
    x = np.random.default_rng(0).normal(size=(4, 6000)).round(2)
    frame = pd.DataFrame(x).add_prefix("the expression of the gene that has the number ").assign(label=[0, 1, 0, 1])
    frame.to_csv(tmp_path / "a.csv", index=False)
    np.testing.assert_allclose(datasets.from_path(tmp_path / "a.csv").train["x"], (x - x.mean(0)) / x.std(0), atol=1e-5)


@pytest.mark.parametrize(("last", "rows"), [("Total,12,2", 3), ("Average,4,", 3), ("average,5,1", 4)])
def test_a_summary_is_no_example_but_an_example_may_be_average(tmp_path, last, rows):
    (tmp_path / "a.csv").write_text(f"grade,dose,label\ngood,1,1\npoor,4,0\ngood,7,1\n{last}\n")
    assert datasets.from_path(tmp_path / "a.csv").size == rows
