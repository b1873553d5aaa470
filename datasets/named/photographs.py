"""Named sets that are published as folders of picture files."""

import numpy as np

from fedjax_lib.datasets.files import File, Publication, blaming_damage
from fedjax_lib.datasets.source import Examples, Pixels, Source
from fedjax_lib.errors import UsageError

TINY_IMAGENET = Publication(
    "tiny_imagenet",
    "https://cs231n.stanford.edu/",
    {"tiny-imagenet-200.zip": "6198c8ae015e2b3e007c7841da39ec069199b9aa3bfa943a462022fe5e43c821"},
    "tiny-imagenet-200.zip",
)
CINIC10 = Publication(
    "cinic10",
    "https://datashare.ed.ac.uk/bitstream/handle/10283/3192/",
    {"CINIC-10.tar.gz": "31b095acf6d75e25a9e028bae82a07a0f94ff6b00671be2802d34ac4efa81a9e"},
    "CINIC-10.tar.gz",
)
# Many people move the validation pictures into a folder a class, and the training pictures out of "images".
_TINY_IMAGENET_FILE = (
    r"(?P<split>train|val)/(?:images/)?(?:(?P<label>n\d+)/)?(?:images/)?(?P<name>[^/]+\.JPEG|val_annotations\.txt)"
)

Labelled = list[tuple[File, str]]


def tiny_imagenet(standardise: bool = True) -> Source:
    """110,000 photographs of 64x64 pixels, in 200 of ImageNet's classes, which are named by their WordNet ids.

    The published validation set is the test set, as the published test set has no labels. Grey pictures get three
    equal channels.

    Args:
        standardise: Gives each channel mean 0 and deviation 1 over the training set, in place of the range 0 to 1.
    """
    found = TINY_IMAGENET.find(_TINY_IMAGENET_FILE)
    annotated: dict[str, str] = {}
    for match, file in found:
        if match["name"].endswith(".txt"):
            with blaming_damage(file.path):
                rows = map(str.split, file.content.decode().strip().splitlines())
                annotated = {name: label for name, label, *_ in rows}
    splits: dict[str, Labelled] = {"train": [], "val": []}
    for match, file in found:
        if match["name"].endswith(".JPEG"):
            if not (label := annotated.get(match["name"], match["label"])):
                raise UsageError(f"{file.path} has no label in val_annotations.txt. Use the published files.")
            splits[match["split"]].append((file, label))
    return _source(TINY_IMAGENET, splits["train"], splits["val"], 64, standardise)


def cinic10(with_validation: bool = False, standardise: bool = True) -> Source:
    """Photographs of 32x32 pixels from CIFAR-10 and ImageNet, in CIFAR-10's classes (Darlow et al.).

    It has 90,000 each for training, validation and testing. Grey pictures get three equal channels.

    Args:
        with_validation: Adds the published validation set to the training set.
        standardise: Gives each channel mean 0 and deviation 1 over the training set, in place of the range 0 to 1.
    """
    splits = "train|valid|test" if with_validation else "train|test"
    found = CINIC10.find(rf"(?P<split>{splits})/(?P<label>[a-z]+)/[^/]+\.png")
    train = [(file, match["label"]) for match, file in found if match["split"] != "test"]
    test = [(file, match["label"]) for match, file in found if match["split"] == "test"]
    return _source(CINIC10, train, test, 32, standardise)


def _source(publication: Publication, train: Labelled, test: Labelled, side: int, standardise: bool) -> Source:
    from fedjax_lib.datasets.readers.images import read_images

    names = tuple(sorted({label for _, label in train}))
    if not train or not test or not {label for _, label in test} <= set(names):
        raise UsageError(
            f"The files of {publication.name} lack a split or a class, beside {(train or test)[0][0].path}. "
            f"Unpack all of {publication.archive}, or none."
        )

    def examples(labelled: Labelled) -> Examples:
        pictures = ((str(file.path), file.content) for file, _ in labelled)
        y = np.searchsorted(names, [label for _, label in labelled]).astype(np.int32)
        return {"x": read_images(pictures, len(y), (side, side, 3)).pixels, "y": y}

    training = examples(train)
    preprocess = Pixels.of(training["x"], standardise)
    return Source(training, examples(test), len(names), preprocess=preprocess, class_names=names)
