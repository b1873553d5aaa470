"""The sheets of a file, whichever format of table it has."""

import contextlib
import csv
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import ParseError

import pyarrow as pa
from PIL import Image

from fedjax_lib.datasets.files import DAMAGE
from fedjax_lib.datasets.readers.delimited import read_delimited
from fedjax_lib.datasets.readers.frames import read_parquet
from fedjax_lib.datasets.readers.json_lines import read_json_lines
from fedjax_lib.datasets.readers.roles import Roles
from fedjax_lib.datasets.readers.sheet import Sheet, read_text, stack
from fedjax_lib.datasets.readers.workbooks import read_workbook
from fedjax_lib.errors import UsageError

JSON_LINES = (".jsonl", ".ndjson", ".jsonlines")


def read_sheets(path: Path, key: str, roles: Roles) -> dict[str, Sheet]:
    """The tables that have the column `key`, by their titles. Only a workbook's have a title, or can be several."""
    with reading(path):
        with path.open("rb") as file:
            magic = file.read(4)
        if magic == b"PAR1":
            return {"": read_parquet(path)}
        if magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
            return read_workbook(path, key, roles)
        text = read_text(path)
        if suffix_of(path) in (*JSON_LINES, ".json") or text.startswith('{"'):
            return {"": read_json_lines(str(path), text)}
        return {"": read_delimited(str(path), text, key, roles)}


def read_sheet(path: Path, key: str, roles: Roles) -> Sheet:
    """All the rows of a file as one sheet."""
    first, *others = read_sheets(path, key, roles).values()
    return stack([first, *others]) if others else first


def suffix_of(file: Path) -> str:
    return Path(file.name.lower().removesuffix(".gz")).suffix


@contextlib.contextmanager
def reading(file: Path) -> Iterator[None]:
    """Blame the file for what goes wrong in reading it."""
    try:
        yield
    except UsageError:
        raise
    except RecursionError:
        raise UsageError(f"Cannot read {file}: it is nested too deeply.") from None
    except (*DAMAGE, RuntimeError, csv.Error, ParseError, pa.ArrowException, Image.DecompressionBombError) as error:
        cause = str(error).partition("\n")[0][:200] or type(error).__name__
        raise UsageError(f"Cannot read {file}: {cause}.") from None
