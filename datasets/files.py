"""Published files: from the user's folder if they are there, else downloaded once."""

import dataclasses
import logging
import os
import sys
from collections.abc import Mapping
from pathlib import Path

import platformdirs

from fedjax_lib.errors import UsageError


def cache_folder() -> Path:
    """Where downloads and compiled programs are kept: `FEDJAX_LIB_CACHE`, or the user's cache folder."""
    return Path(os.environ.get("FEDJAX_LIB_CACHE") or platformdirs.user_cache_dir("fedjax_lib")).expanduser()


@dataclasses.dataclass(frozen=True)
class Publication:
    """A data set's files, with the address that they are under and their SHA-256 checksums."""

    name: str
    url: str
    checksums: Mapping[str, str]

    def fetch(self, file: str) -> Path:
        """The file from `FEDJAX_LIB_DATA`, also if a browser unpacked it; or else a verified download."""
        own = os.environ.get("FEDJAX_LIB_DATA")
        wanted = Path(own or "$FEDJAX_LIB_DATA").expanduser() / self.name / file
        for path in (wanted, wanted.with_name(file.removesuffix(".gz"))):
            if own and path.is_file():
                return path

        import pooch

        pooch.get_logger().setLevel(logging.WARNING)
        folder = cache_folder() / "data" / self.name
        try:
            found = pooch.retrieve(
                self.url + file, f"sha256:{self.checksums[file]}", file, folder, progressbar=sys.stderr.isatty()
            )
        except (OSError, ValueError) as error:
            cause = "its checksum was wrong" if "SHA256" in str(error) else type(error).__name__
            raise UsageError(
                f"Could not download {self.url}{file} ({cause}).\nTry again, or get it another way and save it "
                f"as {wanted}{'' if own else ', with FEDJAX_LIB_DATA set to a folder of your choice'}."
            ) from None
        return Path(found)
