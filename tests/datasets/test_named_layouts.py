"""Named sets, on made-up files in their publishers' layouts."""

import dataclasses
import gzip
import io
import shutil

import h5py
import numpy as np
import pytest
from PIL import Image

import fedjax_lib as fj
from fedjax_lib import datasets
from fedjax_lib.datasets.files import Publication

FORMATS = {".zip": "zip", ".tar.gz": "gztar", ".tar.bz2": "bztar"}


@dataclasses.dataclass
class Publisher:
    root: object
    packed: bool

    def __call__(self, name, archive, files):
        folder = self.root / ("staging" if self.packed else "") / name / (archive if self.packed else "")
        for file, content in files.items():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_bytes(content)
        if self.packed:
            suffix = next(filter(archive.endswith, FORMATS))
            shutil.make_archive(self.root / name / archive.removesuffix(suffix), FORMATS[suffix], folder)


@pytest.fixture(params=[True, False], ids=["packed", "unpacked"])
def publish(request, tmp_path, monkeypatch):
    monkeypatch.setenv("FEDJAX_LIB_DATA", str(tmp_path))
    monkeypatch.setattr(Publication, "_download", lambda self, file: pytest.fail(f"{file} was not found"))
    return Publisher(tmp_path, request.param)


def picture(side, shade, mode="RGB", kind="png"):
    Image.new("L", (side, side), shade).convert(mode).save(file := io.BytesIO(), kind)
    return file.getvalue()


def idx(array):
    return gzip.compress(np.array([0x800 + array.ndim, *array.shape], ">u4").tobytes() + array.tobytes())


def names_of(source, split):
    return [source.class_names[y] for y in getattr(source, split)["y"]]


@pytest.mark.parametrize(
    ("split", "labels", "classes", "names"),
    [("letters", [1, 26], 26, "az"), ("balanced", [10, 38], 47, "Ad"), ("byclass", [9, 38], 62, "9c")],
)
def test_emnist_is_turned_upright_and_numbered_from_zero(publish, split, labels, classes, names):
    images = np.zeros((2, 28, 28), np.uint8)
    images[:, 3, 20] = 255
    kinds = {"images-idx3": idx(images), "labels-idx1": idx(np.array(labels, np.uint8))}
    files = {f"gzip/emnist-{split}-{use}-{kind}-ubyte.gz": kinds[kind] for use in ("train", "test") for kind in kinds}
    publish("emnist", "gzip.zip", files)
    source = datasets.emnist(split)
    assert (source.classes, names_of(source, "train"), names_of(source, "test")) == (classes, [*names], [*names])
    assert np.argwhere(source.test["x"][0]).tolist() == [[20, 3, 0]]


def test_femnist_has_its_writers(publish):
    def hdf5(**writers):
        with h5py.File(content := io.BytesIO(), "w") as file:
            for name, labels in writers.items():
                file[f"examples/{name}/label"] = np.array(labels, np.int32)
                file[f"examples/{name}/pixels"] = np.float32(np.multiply.outer(labels, np.ones((28, 28))) / 255)
        return content.getvalue()

    files = {"fed_emnist_train.h5": hdf5(f1=[11, 37], f0=[5]), "fed_emnist_test.h5": hdf5(f1=[61])}
    publish("femnist", "fed_emnist.tar.bz2", files)
    source = datasets.femnist()
    assert (source.classes, names_of(source, "train"), names_of(source, "test")) == (62, [*"5Bb"], ["z"])
    assert source.train["x"][:, 0, 0, 0].tolist() == [5, 11, 37]
    assert (source.train_clients.tolist(), source.test_clients.tolist()) == ([0, 1, 1], [1])


def test_omniglots_drawers_are_its_clients(publish):
    for folder, alphabet, number in (("images_background", "Greek", "0394"), ("images_evaluation", "Ge_ez", "1100")):
        files = {
            f"{folder}/{alphabet}/character0{character}/{number}_{drawer}.png": picture(105, shade, "1")
            for character in (1, 2)
            for drawer, shade in (("01", 0), ("20", 255))
        }
        publish("omniglot", f"{folder}.zip", files)
    source = datasets.omniglot()
    assert (source.train["x"].shape, source.classes, source.client_names) == ((8, 28, 28, 1), 4, ("01", "20"))
    assert source.train["x"][:, 0, 0, 0].tolist() == (255 * source.train_clients).tolist()
    assert names_of(source, "train")[1:3] == ["Greek/character01", "Greek/character02"]
    assert names_of(datasets.omniglot("alphabet"), "train") == ["Greek"] * 4 + ["Ge_ez"] * 4


@pytest.mark.parametrize("is_rearranged", [False, True])
def test_tiny_imagenet_is_tested_on_its_annotated_validation_set(publish, is_rearranged):
    dark = picture(64, 10, "L", "jpeg")
    light = picture(64, 200, "RGB", "jpeg")
    files = {
        "train/n02/images/n02_0.JPEG": light,
        "train/n01/images/n01_0.JPEG": dark,
        "train/n01/images/._n01_0.JPEG": b"Left by macOS",
        "train/n01/n01_boxes.txt": b"n01_0.JPEG\t0\t0\t63\t63\n",
        "test/images/test_0.JPEG": light,
    }
    if is_rearranged:
        files |= {"val/n02/val_10.JPEG": light, "val/n01/val_2.JPEG": dark}
    else:
        files |= {"val/images/val_10.JPEG": light, "val/images/val_2.JPEG": dark}
        files["val/val_annotations.txt"] = b"val_2.JPEG\tn01\t0\t0\t9\t9\nval_10.JPEG\tn02\t0\t0\t9\t9\n"
    publish("tiny_imagenet", "tiny-imagenet-200.zip", {f"tiny-imagenet-200/{name}": files[name] for name in files})
    source = datasets.tiny_imagenet()
    assert source.class_names == ("n01", "n02")
    for split in (source.train, source.test):
        assert split["x"].shape == (2, 64, 64, 3)
        assert split["x"][:, 0, 0].tolist() == [[(10, 200)[y]] * 3 for y in split["y"]]


def test_cinic10_trains_on_its_validation_set_only_if_asked(publish):
    files = {
        f"{split}/{label}/cifar10-train-1.png": picture(32, shade, mode)
        for shade, split in enumerate(("train", "valid", "test"))
        for label, mode in (("cat", "L"), ("airplane", "RGB"))
    }
    publish("cinic10", "CINIC-10.tar.gz", files)
    source = datasets.cinic10(standardise=False)
    assert (names_of(source, "test"), source.train["x"].max(), source.test["x"].min()) == (["airplane", "cat"], 0, 2)
    assert datasets.cinic10(True, False).train["x"][:, 0, 0, 2].tolist() == [0, 0, 1, 1]


def test_a_part_of_a_set_is_refused(publish):
    publish("cinic10", "CINIC-10.tar.gz", {"train/cat/a.png": picture(32, 0)})
    with pytest.raises(fj.UsageError, match="lack a split"):
        datasets.cinic10()
