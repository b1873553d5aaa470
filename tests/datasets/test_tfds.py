"""Folders that TensorFlow Datasets itself prepares, from builders that download nothing."""

import io
import json
import subprocess
import sys

import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image
from tensorboardX.record_writer import RecordWriter

import fedjax_lib as fj
from fedjax_lib import datasets


def png(index):
    Image.fromarray(np.full((4 + index, 5, 3), 40 * index, np.uint8)).save(file := io.BytesIO(), "png")
    return file.getvalue()


def scan(index):
    Image.fromarray(np.full((4, 5), 1000 + index, np.uint16)).save(file := io.BytesIO(), "png")
    return file.getvalue()


def drawing(index):
    Image.fromarray(np.arange(3)[None] < index % 3).save(file := io.BytesIO(), "png")
    return file.getvalue()


INPUTS = {
    "scans": (tfds.features.Image(shape=(4, 5, 1), dtype=np.uint16), scan),
    "drawings": (tfds.features.Image(shape=(1, 3, 1)), drawing),
    "vectors": (tfds.features.Tensor(shape=(2,), dtype=np.float32), lambda index: np.full(2, index, np.float32)),
    "pictures": (tfds.features.Image(), png),
    "sentences": (tfds.features.Text(), lambda index: f"Kind {'abc'[index % 3]}"),
    "tables": (
        {"size": np.float32, "colour": np.str_},
        lambda index: {"size": float(index), "colour": "red" if index % 3 else "blue"},
    ),
}


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    """A new builder would look for its description in a public bucket."""
    monkeypatch.setattr(tfds.core.DatasetInfo, "initialize_from_bucket", lambda info: None)


class Tiny(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")
    BUILDER_CONFIGS = tuple(tfds.core.BuilderConfig(name=name) for name in (*INPUTS, "needy"))

    def _info(self):
        inputs = INPUTS.get(self.builder_config.name, INPUTS["vectors"])[0]
        features = tfds.features.FeaturesDict({"input": inputs, "kind": tfds.features.ClassLabel(names=list("xyz"))})
        return tfds.core.DatasetInfo(builder=self, features=features, supervised_keys=("input", "kind"))

    def _split_generators(self, manager):
        if self.builder_config.name == "needy":
            raise ModuleNotFoundError(name="tensorflow")
        return {"train": self._generate_examples(6), "test": self._generate_examples(3)}

    def _generate_examples(self, count):
        for index in range(count):
            yield index, {"input": INPUTS[self.builder_config.name][1](index), "kind": index % 3}


@pytest.mark.parametrize(
    ("config", "options", "label_of"),
    [
        ("vectors", {}, lambda x: x[:, 0] % 3),
        ("pictures", {"shape": (3, 2)}, lambda x: x[:, 2, 1, 2] // 40 % 3),
        ("scans", {}, lambda x: (x[:, 0, 0, 0] - 1000) % 3),
        ("drawings", {}, lambda x: x.sum(axis=(1, 2, 3)) / 255),
        ("sentences", {}, lambda x: x[:, 1] - 3),
        ("tables", {}, lambda x: np.rint(x[:, -1] * np.std(range(6)) + 2.5) % 3),
    ],
)
def test_a_builder_is_prepared_and_read(tmp_path, config, options, label_of):
    source = datasets.load(f"tfds:tiny/{config}", directory=str(tmp_path), **options)
    assert (source.class_names, source.size, len(source.test["y"])) == (("x", "y", "z"), 6, 3)
    for part in (source.train, source.test):
        np.testing.assert_array_equal(label_of(part["x"]), part["y"])


def prepare(folder, file_format):
    builder = Tiny(config="vectors", data_dir=folder)
    builder.download_and_prepare(
        file_format="parquet", download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    if file_format == "tfrecord":  # The library writes these only through TensorFlow, so another frames its records.
        for split in ("train", "test"):
            (path,) = builder.info.splits[split].filepaths
            writer = RecordWriter(str(path.with_name(path.name.replace("parquet", "tfrecord"))))
            for example in builder.as_data_source(split):
                writer.write(builder.info.features.serialize_example(example))
            writer.close()
            path.unlink()
        info = builder.data_path / "dataset_info.json"
        info.write_text(json.dumps(json.loads(info.read_text()) | {"fileFormat": "tfrecord"}))


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_any_damage_to_a_tfrecord_is_refused(tmp_path):
    prepare(tmp_path, "tfrecord")
    assert datasets.load("tfds:tiny/vectors", directory=str(tmp_path)).size == 6
    (path,) = tmp_path.rglob("*train.tfrecord*")
    whole = path.read_bytes()
    record = len(whole) // 6
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(0, record, 5)]
    for content in (*flipped, whole[:-1], whole[:-record], whole + whole[:record]):
        path.write_bytes(content)
        with pytest.raises(fj.UsageError, match=r"train\.tfrecord.* is damaged"):
            datasets.load("tfds:tiny/vectors", directory=str(tmp_path))


@pytest.mark.parametrize("file_format", ["parquet", "tfrecord"])
def test_a_prepared_folder_is_read_without_its_builder_or_tensorflow(tmp_path, file_format):
    prepare(tmp_path, file_format)
    script = f"""if True:
        import sys
        from fedjax_lib import datasets
        source = datasets.load("tfds:tiny/vectors", directory={str(tmp_path)!r})
        print(sorted(source.train["x"][:, 0].tolist()), "tensorflow" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-P", "-c", script], text=True).endswith(
        "[0.0, 1.0, 2.0, 3.0, 4.0, 5.0] False\n"
    )


def test_a_builder_that_needs_tensorflow_names_the_extra(tmp_path):
    with pytest.raises(fj.UsageError, match=r"fedjax-lib\[tensorflow\]"):
        datasets.load("tfds:tiny/needy", directory=str(tmp_path))
