import contextlib
import dataclasses
import gzip
import hashlib
import http.server
import io
import tarfile
import threading
import zipfile

import numpy as np
import pytest
from sklearn.datasets import load_digits

import fedjax_lib as fj
from fedjax_lib import datasets
from fedjax_lib.datasets.named import images, sequences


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
    publication = getattr(images, name.upper())
    for file, checksum in publication.checksums.items():
        assert hashlib.sha256(publication.fetch(file).read_bytes()).hexdigest() == checksum


@pytest.mark.parametrize(
    ("name", "shape", "test", "classes", "clients"),
    [
        pytest.param(*case, marks=pytest.mark.real_data(folder))
        for folder, *case in [
            ("qmnist", "mnist_writers", (60_000, 28, 28, 1), 10_000, 10, 539),
            ("cifar10", "cifar10", (50_000, 32, 32, 3), 10_000, 10, None),
            ("adult", "adult", (32_561, 108), 16_281, 2, None),
            ("shakespeare", "shakespeare", (10_499, 80), 2_493, 66, 299),
            ("hapt", "har", (5_378, 128, 6), 10_411 - 5_378, 6, 30),
            ("sentiment", "sentiment", (2_400, 32), 600, 2, 3),
            ("nsl_kdd", "nsl_kdd", (25_192, 118), 22_544, 5, None),
            ("medmnist", "medmnist", (4_708 + 524 + 546 + 78, 28, 28, 1), 624 + 156, 2, 2),
            ("bike_sharing", "bike_sharing", (13_897, 58), 17_379 - 13_897, None, None),
        ]
    ],
)
def test_named_sets_have_their_published_sizes(name, shape, test, classes, clients):
    source = datasets.load(name)
    assert (source.train["x"].shape, len(source.test["y"]), source.classes) == (shape, test, classes)
    assert clients == (source.client_names and datasets.federate(source, datasets.natural()).num_clients)


@pytest.mark.real_data("adult", "nsl_kdd", "cifar10")
def test_named_sets_have_their_published_statistics():
    adult = datasets.adult()
    assert (adult.train["y"].sum(), adult.test["y"].sum(), adult.train["sensitive"].sum()) == (7_841, 3_846, 21_790)
    assert np.bincount(datasets.nsl_kdd().train["y"]).tolist() == [13_449, 9_234, 2_289, 209, 11]
    np.testing.assert_allclose(datasets.cifar10().preprocess.mean, (0.4914, 0.4822, 0.4465), atol=1e-4)


@pytest.mark.real_data("shakespeare")
def test_shakespeares_targets_are_the_next_characters():
    source = datasets.shakespeare()
    row = np.argmax(source.train_clients == source.client_names.index("First Citizen"))
    x, y = ("".join(source.class_names[token] for token in source.train[field][row]) for field in "xy")
    assert (x[:17], y[:16], x[1:]) == ("Before we proceed", "efore we proceed", y[:-1])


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
        monkeypatch.setattr(images, name, dataclasses.replace(getattr(images, name), url=url, checksums=checksums))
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
    with pytest.raises(fj.UsageError, match=r"t10k-images-idx3-ubyte\.gz is damaged"):
        datasets.mnist()


def serve_archive(server, monkeypatch, module, name, content):
    publication = getattr(module, name)
    server.files[f"/{publication.archive}"] = content
    checksums = {
        publication.archive: publication.checksums[publication.archive] and hashlib.sha256(content).hexdigest()
    }
    url = f"http://127.0.0.1:{server.server_port}/"
    monkeypatch.setattr(module, name, dataclasses.replace(publication, url=url, checksums=checksums))


def test_cifar100_is_read_from_its_archive_downloaded_or_in_the_users_folder(server, monkeypatch, tmp_path):
    planes = np.repeat([10, 20, 30], 1024)
    planes[1] = 99
    record, archive = bytes([3, 42, *planes.tolist()]), io.BytesIO()
    names = "\n".join(f"class{index}" for index in range(100)).encode()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        for file, content in {"train.bin": record * 3, "test.bin": record, "fine_label_names.txt": names}.items():
            member = tarfile.TarInfo(f"cifar-100-binary/{file}")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    serve_archive(server, monkeypatch, images, "CIFAR100", archive.getvalue())
    source = datasets.cifar100(standardise=False)
    assert (source.classes, source.train["y"].tolist(), source.test["superclass"].tolist()) == (100, [42] * 3, [3])
    assert source.test["x"][0, 0, :2].tolist() == [[10, 20, 30], [99, 20, 30]]
    server.files.clear()
    (tmp_path / "cache" / "data").rename(tmp_path / "data")
    assert datasets.cifar100(standardise=False).size == 3


def test_an_archive_without_a_checksum_is_not_kept_if_it_is_cut_off_or_corrupt(server, monkeypatch, tmp_path):
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as zipped:
        for site in ("amazon_cells", "imdb", "yelp"):
            zipped.writestr(f"sentences/{site}_labelled.txt", 'A "fine film\t1\nA dull film\t0\n' * 5)
    for content, server.missing_bytes in [(archive.getvalue(), 10), (b"<html>Try again later</html>", 0)]:
        serve_archive(server, monkeypatch, sequences, "SENTIMENT", content)
        with pytest.raises(fj.UsageError, match=f"save it as {tmp_path}/data/sentiment/sentiment"):
            datasets.sentiment()
        assert not [path for path in tmp_path.rglob("*") if path.is_file()]
    serve_archive(server, monkeypatch, sequences, "SENTIMENT", archive.getvalue())
    assert datasets.sentiment().size == 24


@pytest.mark.real_data("hapt")
@pytest.mark.slow
def test_validation_windows_of_har_do_not_overlap_those_that_are_trained_on():
    data = datasets.federate(datasets.load("har"), datasets.iid(10), validation=0.1)
    trained = {half.tobytes() for x in data.train.examples["x"] for half in np.split(x, 2)}
    shared = [any(half.tobytes() in trained for half in np.split(x, 2)) for x in data.validation.examples["x"]]
    assert len(shared) == 540
    assert sum(shared) <= 1  # The count is exact, so one bout is cut.
