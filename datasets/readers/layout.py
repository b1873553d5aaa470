"""Which files are for training, which for testing and which public, and whose each is."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

from fedjax_lib.datasets.readers.splits import Parts, Share, divide, key_of, use_of, without_use
from fedjax_lib.errors import UsageError

SPLIT_ENDINGS = (".train", ".test", ".val", ".valid", ".dev")
"""As in adult.test, where the ending is part of the name."""


@dataclasses.dataclass(frozen=True)
class Place:
    """The files of the training set, of the test set, or of the public data.

    Attributes:
        root: The file or folder that the user named.
        names: For each file, what its path says besides its use: of a client, and for an image of its class.
    """

    root: Path
    names: Mapping[Path, Parts]

    @classmethod
    def of(cls, root: Path, files: Sequence[Path], are_images: bool) -> "Place":
        """With the paths as they are."""

        def parts(file: Path) -> Parts:
            *folders, name = file.relative_to(root).parts
            name = name.removesuffix(".gz")
            stem = name if name.lower().endswith(SPLIT_ENDINGS) else name.rpartition(".")[0]
            return tuple(folders) if are_images else (*folders, stem)

        return cls(root, {file: parts(file) if root.is_dir() else () for file in files})

    @property
    def files(self) -> list[Path]:
        return list(self.names)

    def client_of(self, file: Path) -> str | None:
        """In a folder, each file is a client."""
        return "/".join(self.names[file]) or None


Places = dict[str, Place]
"""By use: "train", and perhaps "test" and "public"."""


def arranged(given: Places, are_images: bool) -> Places:
    """The places after the names of the training folder's files have had their say. No file is in two of them."""
    train = given["train"]
    test = given.get("test")
    if test is not None:
        apart = set(map(_identity, test.files))
        if not (names := {file: parts for file, parts in train.names.items() if _identity(file) not in apart}):
            raise UsageError(f"test is {test.root}, which holds all the training data. Give a separate file or folder.")
        train = Place(train.root, names)
    shares = dict(zip(train.names, _shares(train, are_images, test is not None), strict=True))
    owners = {file: share.parts for file, share in shares.items() if share.use == "train"}
    tested = {file: share.parts for file, share in shares.items() if share.use == "test"}
    if test is not None:
        tested = {file: parts if are_images else without_use(parts, "test") for file, parts in test.names.items()}
    # In seg_train/ and seg_test/, or heart_train.csv and heart_test.csv, what is left names the data and no client.
    marked = {part for parts in train.names.values() for part in parts}
    titles = {rest for part in marked for rest in without_use((part,), "train") if rest != part}
    while (first := _shared_first(owners)) in titles:
        owners = {file: parts[1:] for file, parts in owners.items()}
        tested = {file: parts[1:] if parts[:1] == (first,) else parts for file, parts in tested.items()}
    if not are_images:
        tested = as_in_training(tested, list(owners.values()))
    places = given | {"train": Place(train.root, owners)}
    return places | {"test": Place((test or train).root, tested)} if tested else places


def as_in_training(tested: Mapping[Path, Parts], owners: Sequence[Parts]) -> dict[Path, Parts]:
    """The test files' names, spelled as their clients' training files are. If none has a client, they name none."""
    exact = set(owners)
    known = {key_of(parts): parts for parts in owners}
    found = {file: parts if parts in exact else known.get(key_of(parts)) for file, parts in tested.items()}
    return {file: (found[file] or parts) if any(found.values()) else () for file, parts in tested.items()}


def require_public_apart(places: Places) -> None:
    own = {_identity(file) for use, place in places.items() if use != "public" for file in place.files}
    if "public" in places and (both := [file for file in places["public"].files if _identity(file) in own]):
        raise UsageError(f"public has {both[0]}, which is among the clients' data. Give data that anyone may see.")


def _shares(place: Place, are_images: bool, has_test: bool) -> list[Share]:
    paths = list(place.names.values())
    names = list(map(str, place.names))
    if not are_images or all(len(parts) > 1 and use_of(parts[-1]) for parts in set(paths)):
        return divide(paths, names, has_test=has_test)
    # The last folder is a class, which may well be trains.
    shares = divide([parts[:-1] for parts in paths], names, has_test=has_test)
    shares = [Share(share.use, share.parts + parts[-1:]) for share, parts in zip(shares, paths, strict=True)]
    for parts in {share.parts for share in shares if share.use == "train"}:
        if len(parts) == 1 and use_of(parts[0]) == "test":
            raise UsageError(f"{place.root / parts[0]} has test images of no class. Arrange them as test/class/image.")
    return shares


def _shared_first(owners: Mapping[Path, Parts]) -> str | None:
    firsts = {parts[0] if parts else None for parts in owners.values()}
    return firsts.pop() if len(firsts) == 1 else None


def _identity(file: Path) -> tuple[int, int] | Path:
    """The same under any link to the file."""
    about = file.stat()
    return (about.st_dev, about.st_ino) if about.st_ino else file.resolve()
