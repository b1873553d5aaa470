"""Named sets of images."""

import dataclasses
import io
import math
from importlib import metadata

import numpy as np

from fedjax_lib.datasets.files import File, Publication, blaming_damage
from fedjax_lib.datasets.source import Examples, Pixels, Source, join_domains
from fedjax_lib.errors import UsageError

MNIST = Publication(
    "mnist",
    "https://storage.googleapis.com/cvdf-datasets/mnist/",
    {
        "train-images-idx3-ubyte.gz": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
        "train-labels-idx1-ubyte.gz": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
        "t10k-images-idx3-ubyte.gz": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
        "t10k-labels-idx1-ubyte.gz": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    },
)
QMNIST = Publication(
    "qmnist",
    "https://raw.githubusercontent.com/facebookresearch/qmnist/master/",
    {"qmnist-train-labels-idx2-int.gz": "2c05dc77f6b916b38e455e97ab129a42a444f3dbef09b278a366f82904e0dd9f"},
)
FASHION_MNIST = Publication(
    "fashion_mnist",
    "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
    {
        "train-images-idx3-ubyte.gz": "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
        "train-labels-idx1-ubyte.gz": "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
        "t10k-images-idx3-ubyte.gz": "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
        "t10k-labels-idx1-ubyte.gz": "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
    },
)
CIFAR10 = Publication(
    "cifar10",
    "https://www.cs.toronto.edu/~kriz/",
    {"cifar-10-binary.tar.gz": "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"},
    "cifar-10-binary.tar.gz",
)
CIFAR100 = Publication(
    "cifar100",
    "https://www.cs.toronto.edu/~kriz/",
    {"cifar-100-binary.tar.gz": "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec"},
    "cifar-100-binary.tar.gz",
)
MEDMNIST = Publication(
    "medmnist",
    "https://zenodo.org/records/10519652/files/",
    {
        "pneumoniamnist.npz": "e1792d3f03751cb101e99f19a63b3c1941436c988665f47853417b05be250cd8",
        "breastmnist.npz": "3a22d2a4625e7dd8903f0f59030e81a3d0c222bece2e5e10927456cb50efdec1",
    },
)
_CLOTHES = ("T-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot")


def digits() -> Source:
    """1,797 handwritten digits of 8x8 pixels, which ship with scikit-learn. A fixed fifth is the test set."""
    # Importing scikit-learn to call `load_digits` would take longer than training on them.
    path = metadata.distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    table = np.loadtxt(str(path), np.int32, delimiter=",")
    x = table[:, :-1].reshape(-1, 8, 8, 1).astype(np.float32) / 16
    y = table[:, -1]
    is_test = np.zeros(len(y), bool)
    is_test[np.argsort(y, kind="stable")[::5]] = True
    return Source({"x": x[~is_test], "y": y[~is_test]}, {"x": x[is_test], "y": y[is_test]}, classes=10)


def mnist(standardise: bool = False) -> Source:
    """70,000 handwritten digits of 28x28 pixels (LeCun, Cortes and Burges).

    Args:
        standardise: Gives the pixels mean 0 and deviation 1 over the training set, in place of the range 0 to 1.
    """
    return _mnist_like(MNIST, standardise)


def mnist_writers(standardise: bool = False) -> Source:
    """MNIST with its 539 training writers as clients (Yadav and Bottou). The test set is by other people.

    Args:
        standardise: Gives the pixels mean 0 and deviation 1 over the training set, in place of the range 0 to 1.
    """
    source = mnist(standardise)
    (file,) = QMNIST.read("qmnist-train-labels-idx2-int.gz")
    records = _read_idx(file, ">i4", dimensions=2)
    if not np.array_equal(records[:, 0], source.train["y"]):
        raise UsageError(f"{file.path} does not describe these MNIST files, row for row. Use the original ones.")
    writers, owners = np.unique(records[:, 2], return_inverse=True)
    nobody = np.full(len((source.test or {})["y"]), -1)
    return dataclasses.replace(source, train_clients=owners, test_clients=nobody, client_names=tuple(map(str, writers)))


def fashion_mnist(standardise: bool = False) -> Source:
    """70,000 pictures of clothes of 28x28 pixels, in 10 classes (Xiao, Rasul and Vollgraf).

    Args:
        standardise: Gives the pixels mean 0 and deviation 1 over the training set, in place of the range 0 to 1.
    """
    return dataclasses.replace(_mnist_like(FASHION_MNIST, standardise), class_names=_CLOTHES)


def cifar10(standardise: bool = True) -> Source:
    """60,000 colour photographs of 32x32 pixels, in 10 classes (Krizhevsky).

    Args:
        standardise: Gives each channel mean 0 and deviation 1 over the training set, in place of the range 0 to 1.
    """
    files = ["batches.meta.txt", "test_batch.bin", *(f"data_batch_{index}.bin" for index in range(1, 6))]
    return _cifar(CIFAR10.read(*(f"cifar-10-batches-bin/{file}" for file in files)), ["y"], standardise)


def cifar100(standardise: bool = True) -> Source:
    """60,000 colour photographs of 32x32 pixels, in 100 classes (Krizhevsky). The field "superclass" has 20 values.

    Args:
        standardise: Gives each channel mean 0 and deviation 1 over the training set, in place of the range 0 to 1.
    """
    files = CIFAR100.read(*(f"cifar-100-binary/{file}" for file in ("fine_label_names.txt", "test.bin", "train.bin")))
    return _cifar(files, ["superclass", "y"], standardise)


def medmnist() -> Source:
    """Chest X-rays and breast ultrasound of 28x28 pixels (Yang et al.): two domains, each asking "is it diseased?"

    Label 1 is pneumonia or a malignant tumour, which reverses BreastMNIST's own labels. The published
    validation images join the training set.
    """

    def modality(file: File, diseased: int) -> Source:
        with blaming_damage(file.path), np.load(io.BytesIO(file.content), allow_pickle=False) as arrays:
            train, test = (
                {
                    "x": np.concatenate([arrays[f"{part}_images"] for part in parts])[..., None],
                    "y": (np.concatenate([arrays[f"{part}_labels"][:, 0] for part in parts]) == diseased).astype("i4"),
                }
                for parts in (["train", "val"], ["test"])
            )
        return Source(train, test, 2, preprocess=Pixels((0.5,), (0.5,)), class_names=("normal or benign", "diseased"))

    chest, breast = MEDMNIST.read("pneumoniamnist.npz", "breastmnist.npz")
    return join_domains(chest_xray=modality(chest, diseased=1), breast_ultrasound=modality(breast, diseased=0))


def read_idx_pair(images: File, labels: File) -> Examples:
    x = _read_idx(images, "u1", dimensions=3)
    y = _read_idx(labels, "u1", dimensions=1)
    if len(x) != len(y):
        raise UsageError(f"{images.path} has {len(x)} images, but {labels.path} {len(y)} labels.")
    return {"x": x[..., None], "y": y.astype(np.int32)}


def _mnist_like(publication: Publication, standardise: bool) -> Source:
    def part(prefix: str) -> Examples:
        kinds = ("images-idx3", "labels-idx1")
        return read_idx_pair(*publication.read(*(f"{prefix}-{kind}-ubyte.gz" for kind in kinds)))

    train = part("train")
    return Source(train, part("t10k"), classes=10, preprocess=Pixels.of(train["x"], standardise))


def _read_idx(file: File, dtype: str, dimensions: int) -> np.ndarray:
    """An IDX file: a magic number that ends in the number of axes, their big-endian lengths, then the values."""
    with blaming_damage(file.path):
        magic, *shape = np.frombuffer(file.content, ">u4", count=1 + dimensions).tolist()
        values = np.frombuffer(file.content, dtype, offset=4 + 4 * dimensions)
        if magic % 256 != dimensions or len(values) != math.prod(shape):
            raise ValueError("its header does not match its contents")
    return values.reshape(shape)


def _cifar(files: list[File], labels: list[str], standardise: bool) -> Source:
    """The classes' names, the test file and the training files. A record is its labels, then three planes of pixels."""

    def read(file: File) -> Examples:
        with blaming_damage(file.path):
            records = np.frombuffer(file.content, np.uint8).reshape(-1, len(labels) + 3 * 32 * 32)
        images = records[:, len(labels) :].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        return {"x": images, **{name: records[:, index].astype(np.int32) for index, name in enumerate(labels)}}

    names = tuple(files[0].content.decode("ascii", "replace").split())
    parts = list(map(read, files[1:]))
    test, train = (
        {field: np.concatenate([part[field] for part in some]) for field in parts[0]} for some in (parts[:1], parts[1:])
    )
    return Source(train, test, len(names), preprocess=Pixels.of(train["x"], standardise), class_names=names)
