"""A size that could only end in a traceback or a long wait is refused."""

import io
import zipfile

import numpy as np
import pytest
from commands import cli

import fedjax_lib as fj
from fedjax_lib import datasets


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("data.name=synthetic data.clients=1000000000", "data.clients must be at most"),
        ("data.name=synthetic data.clients=1000000", "Lower one of them"),
        ("data.name=synthetic data.features=1000000 data.classes=1000000", "Lower one of them"),
        ("partition.clients=1000000000", "clients must be at most"),
        ("partition.name=classes partition.clients=50000000", "examples cannot give"),
        ("model.hidden=1000000,1000000", "Choose a smaller model"),
        ("model.hidden=" + "8," * 999, "at most 200 layers"),
        ("cohort.epochs=1000000000", "cohort.epochs must be at most"),
        ("algorithm.name=ifca algorithm.clusters=100000", "algorithm.clusters must be at most"),
        ("rounds=" + "9" * 30, "over 64 bits"),
        ("rounds=" + "9" * 5000, "thousands of digits"),
        ("model.hidden=" + "[" * 5000 + "]" * 5000, "nested too deeply"),
    ],
    ids=lambda text: text[:50],
)
def test_settings(tmp_path, settings, message):
    assert message in cli("run", *settings.split(), "--out", tmp_path / "run", status=2).stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a = " + "[" * 10**5 + "]" * 10**5, "nested too deeply"),
        ("a = " + "{b = " * 50 + "1" + "}" * 50, "nested too deeply"),
        ("a." * 10**5 + "a = 1", "nested too deeply"),
        ("[" + "a." * 10**5 + "a]", "nested too deeply"),
        ("#" * 2**22, "too large for a config"),
    ],
    ids=["lists", "tables", "key", "header", "size"],
)
def test_config_files(tmp_path, text, message):
    (tmp_path / "a.toml").write_text(text)
    assert message in cli("run", tmp_path / "a.toml", "--out", tmp_path / "run", status=2).stderr


def test_deep_json(tmp_path):
    (tmp_path / "a.json").write_text('{"user_data": ' + "[" * 10**5 + "]" * 10**5 + "}")
    with pytest.raises(fj.UsageError, match="nested too deeply"):
        datasets.from_path(tmp_path / "a.json")


@pytest.mark.parametrize(("shape", "message"), [((10**12, 8), "more than the file holds"), ((10**12, 0), "nothing")])
def test_an_npz_file_that_lies_about_its_size(tmp_path, shape, message):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": shape})
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        for name in ("x.npy", "y.npy"):
            archive.writestr(name, header.getvalue() + bytes(64))
    with pytest.raises(fj.UsageError, match=message):
        datasets.from_path(tmp_path / "a.npz")
