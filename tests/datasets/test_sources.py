import contextlib
import dataclasses
import gzip
import hashlib
import http.server
import sys
import threading

import numpy as np
import pytest
from sklearn.datasets import load_digits

import fedjax_lib as fj
from fedjax_lib import datasets
from fedjax_lib.datasets import sources


def test_digits_are_scikit_learns():
    source, original = datasets.digits(), load_digits()
    rows = [np.c_[part["x"].reshape(-1, 64) * 16, part["y"]] for part in (source.train, source.test)]
    assert sorted(np.concatenate(rows).tolist()) == sorted(np.c_[original.data, original.target].tolist())
    assert np.ptp(np.bincount(source.test["y"])) <= 2


@pytest.mark.real_data("mnist", "fashion_mnist")
@pytest.mark.parametrize(("name", "mean"), [("mnist", 0.1307), ("fashion_mnist", 0.2860)])
def test_published_sets(name, mean):
    source = datasets.load(name)
    assert (source.train["x"].shape, source.train["x"].dtype, len(source.test["y"])) == (
        (60_000, 28, 28, 1),
        np.uint8,
        10_000,
    )
    assert source.preprocess(source.train)["x"].mean() == pytest.approx(mean, abs=1e-4)
    publication = getattr(sources, name.upper())
    for file, checksum in publication.checksums.items():
        assert hashlib.sha256(publication.fetch(file).read_bytes()).hexdigest() == checksum


def test_synthetic_alpha_changes_no_label_and_beta_moves_the_inputs():
    base, other_alpha, other_beta = (datasets.synthetic(*knobs) for knobs in ((0, 1), (5, 1), (0, 0)))
    np.testing.assert_array_equal(base.train["y"], other_alpha.train["y"])
    assert np.abs(base.train["x"] - other_beta.train["x"]).mean() > 0.1
    data = datasets.federate(base, datasets.natural())
    sizes = data.train.sizes + data.test.sizes
    assert (data.num_clients, sizes.min() >= 50) == (30, True)
    np.testing.assert_array_equal(data.train.sizes, np.floor(0.9 * sizes + 1e-9))
    np.testing.assert_allclose(datasets.synthetic(iid=True).train["x"].var(axis=0), np.arange(1, 61) ** -1.2, rtol=0.1)


def idx_files(shade):
    def idx(array):
        return gzip.compress(np.array([0x800 + array.ndim, *array.shape], ">u4").tobytes() + array.tobytes())

    parts = {
        "images-idx3": idx(np.full((4, 28, 28), shade, np.uint8)),
        "labels-idx1": idx(np.arange(4, dtype=np.uint8)),
    }
    return {f"{prefix}-{kind}-ubyte.gz": content for prefix in ("train", "t10k") for kind, content in parts.items()}


@pytest.fixture
def server(monkeypatch, tmp_path):
    """A loopback server that stands in for both publishers. It serves whatever `server.files` holds."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            content = httpd.files[self.path]
            self.send_response(200)
            self.send_header("Content-Length", str(len(content) + httpd.missing_bytes))
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    httpd = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    httpd.files, httpd.missing_bytes = {}, 0
    for shade, name in enumerate(("MNIST", "FASHION_MNIST"), start=1):
        files = idx_files(shade)
        httpd.files |= {f"/{name}/{file}": content for file, content in files.items()}
        checksums = {file: hashlib.sha256(content).hexdigest() for file, content in files.items()}
        url = f"http://127.0.0.1:{httpd.server_port}/{name}/"
        monkeypatch.setattr(sources, name, dataclasses.replace(getattr(sources, name), url=url, checksums=checksums))
    monkeypatch.setenv("FEDJAX_LIB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("FEDJAX_LIB_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
    with contextlib.closing(httpd.socket):
        yield httpd
        httpd.shutdown()


def test_downloads_are_cached_apart_though_their_files_share_names(server):
    assert [datasets.load(name).train["x"].max() for name in ("mnist", "fashion_mnist")] == [1, 2]
    server.files.clear()
    assert datasets.mnist().train["x"].max() == 1


@pytest.mark.parametrize("fault", ["cut off", "corrupt"])
def test_a_bad_download_is_not_kept_and_the_error_says_where_to_put_the_file(server, tmp_path, fault):
    if fault == "corrupt":
        server.files = dict.fromkeys(server.files, b"junk")
    else:
        server.missing_bytes = 10
    with pytest.raises(fj.UsageError, match=f"save it as {tmp_path}/data/mnist/train-images-idx3-ubyte.gz"):
        datasets.mnist()
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_the_users_folder_comes_first_unpacked_or_not_and_damage_is_named(server, tmp_path):
    (folder := tmp_path / "data" / "mnist").mkdir(parents=True)
    for file, content in idx_files(7).items():
        (folder / file.removesuffix(".gz")).write_bytes(gzip.decompress(content))
    assert datasets.mnist().test["x"].max() == 7
    (folder / "t10k-images-idx3-ubyte.gz").write_bytes(idx_files(7)["t10k-images-idx3-ubyte.gz"][:-12])
    with pytest.raises(fj.UsageError, match=r"t10k-images-idx3-ubyte\.gz is not a whole IDX file"):
        datasets.mnist()


@pytest.mark.skipif(sys.platform != "linux", reason="TensorFlow Datasets installs array_record only on Linux")
def test_a_tfds_builder_is_prepared_and_read(tmp_path):
    import tensorflow_datasets as tfds

    class TinyShades(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {
                "pixels": tfds.features.Tensor(shape=(2,), dtype=np.float32),
                "kind": tfds.features.ClassLabel(num_classes=3),
            }
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features), supervised_keys=("pixels", "kind")
            )

        def _split_generators(self, manager):
            return {"train": self._generate_examples(6), "test": self._generate_examples(3)}

        def _generate_examples(self, count):
            for index in range(count):
                yield index, {"pixels": np.full(2, index, np.float32), "kind": index % 3}

    source = datasets.load("tfds:tiny_shades", directory=str(tmp_path))
    assert (source.classes, sorted(source.train["x"][:, 0]), len(source.test["y"])) == (3, list(range(6)), 3)
    np.testing.assert_array_equal(source.train["y"], source.train["x"][:, 0] % 3)
