"""A graph's edges, from a text file."""

import re
from pathlib import Path

import numpy as np

from fedjax_lib.datasets.readers.delimited import read_delimited
from fedjax_lib.datasets.readers.roles import Roles
from fedjax_lib.datasets.readers.sheet import MOST_TEXT_BYTES, read_text
from fedjax_lib.datasets.records import require_size
from fedjax_lib.errors import UsageError

_ENDS = ("source", "target")
_HEADER = re.compile(r"""(?im)^(?![#%])(?=.*\bsource\b)(?=.*\btarget\b).*[,;\t|]""")
_COMMENT = re.compile(r"%|#(?!N/A|[A-Z/0]+[!?])")  # A spreadsheet's error, such as #REF!, is none.
_FORMS = "Write two clients on each line, or save a table with the columns 'source' and 'target'."


def read_edges(path: str | Path) -> np.ndarray:
    """A row of text `(source, target)` for each edge in a file, for `peers.from_edges`.

    The file is a table with the columns "source" and "target", or has no header and just two ends on each line, as
    NetworkX and SNAP write it. There, a line that begins with # or % is a comment.
    """
    path = Path(path).expanduser()
    if not path.is_file():
        raise UsageError(f"edges is {path}, which is not a file.")
    require_size(str(path), path.stat().st_size, "Keep fewer edges.", MOST_TEXT_BYTES)
    text = read_text(path)
    lines = text.splitlines()
    return _table(path, text) if any(map(_HEADER.match, lines)) else _pairs(path, lines)


def _table(path: Path, text: str) -> np.ndarray:
    sheet = read_delimited(str(path), text, _ENDS[0], Roles())
    sheet = sheet.only(sheet.found([*_ENDS, "weight"]))
    if weight := sheet.find("weight"):
        weights = sheet.columns[weight].to_numpy()
        if (uneven := weights != weights[0]).any():
            sheet.refuse(weight, uneven, "differs from the first. Weights come from the degrees; delete the column")
    columns = []
    for end in _ENDS:
        if (name := sheet.find(end)) is None:
            raise UsageError(f"{path} has no column {end!r}. {_FORMS}")
        columns.append(sheet.columns[name].to_numpy().astype(str))
        if (columns[-1] == "").any():
            sheet.refuse(name, columns[-1] == "", "is no client. Fill it in, or delete the row")
    return np.column_stack(columns)


def _pairs(path: Path, lines: list[str]) -> np.ndarray:
    pairs = []
    for number, line in enumerate(lines, 1):
        line = line.strip().removesuffix("{}")  # NetworkX's mark for an edge without attributes.
        cells = re.split(r"[,;\t|]", line) if re.search(r"[,;\t|]", line) else line.split()
        ends = [end for cell in cells if (end := cell.strip().strip('"').strip())]
        if ends and not _COMMENT.match(ends[0]) and [end.lower() for end in ends] != [*_ENDS]:
            if len(ends) != 2:
                raise UsageError(f"{path}, line {number}: {line!r:.60} is not one edge. {_FORMS}")
            pairs.append(ends)
    if not pairs:
        raise UsageError(f"{path} has no edges. {_FORMS}")
    return np.array(pairs)
