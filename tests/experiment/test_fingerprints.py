"""An edit of a user's code is noticed if a run's factory leads to it, and only then."""

import linecache
import sys
import types

import pytest

from fedjax_lib.experiment.config.fingerprints import fingerprints

FILES = {
    "lab/__init__.py": "from .nets import *\n",
    "lab/nets.py": '''
import numpy as np
import fedjax_lib as fj
import shared_parts
from . import layers
from .layers import act as activation, unused

WIDTHS = [8]
WIDTHS.append(4)
x = 1
ACTS, GAIN = {}, None

def register(function):
    ACTS[function.__name__] = function

@register
def squash(x):
    return x / 2

def setup():
    global GAIN
    GAIN = 3

setup()

class Net(layers.Base):
    """A net."""

    def __call__(self, x):  # A comment.
        from late import last
        return last(activation(x) * shared_parts.scale(WIDTHS) * np.pi) + ACTS["squash"](GAIN)

def other():
    return 1

raise SystemExit("This is never run.")

if __name__ == "__main__":
    fj.run({"model.name": Net}, "rounds=3")
''',
    "lab/layers.py": "class Base:\n    depth = 2\n\ndef act(x):\n    return max(x, 0)\n\ndef unused():\n    return 0\n",
    "shared_parts.py": "def scale(widths):\n    return sum(widths)\n\ndef spare():\n    return 5\n",
    "late.py": "def last(x):\n    return +x\n",
}


@pytest.mark.parametrize(
    ("file", "old", "new", "changed"),
    [
        ("lab/nets.py", "np.pi", "np.e", "lab.nets:Net"),
        ("lab/nets.py", "[8]", "[9]", "lab.nets:WIDTHS"),
        ("lab/nets.py", "append(4)", "append(5)", "lab.nets:WIDTHS"),
        ("lab/nets.py", "import numpy as", "import jax.numpy as", "lab.nets:np"),
        ("lab/nets.py", "act as activation, unused", "unused as activation", "lab.nets:activation"),
        ("lab/layers.py", "depth = 2", "depth = 3", "lab.layers:Base"),
        ("lab/layers.py", "max(x, 0)", "min(x, 0)", "lab.layers:act"),
        ("shared_parts.py", "sum(", "max(", "shared_parts:scale"),
        ("late.py", "+x", "-x", "late:last"),
        ("lab/nets.py", "x / 2", "x / 3", "lab.nets:ACTS"),
        ("lab/nets.py", "GAIN = 3", "GAIN = 4", "lab.nets:setup"),
        ("lab/nets.py", "(self, x):", "(self, x: float) -> float:", None),
        ("lab/nets.py", "A net.", "A better net.", None),
        ("lab/nets.py", "# A comment.", "\n", None),
        ("lab/nets.py", "\n", "\r\n", None),
        ("lab/nets.py", "x = 1", "x = 2", None),
        ("lab/nets.py", "return 1", "return 2", None),
        ("lab/nets.py", ", unused", "", None),
        ("lab/nets.py", '"rounds=3")', '"rounds=3").predict([1])', None),
        ("lab/layers.py", "return 0", "return 1", None),
        ("shared_parts.py", "return 5", "return 6", None),
    ],
)
def test_what_counts_as_an_edit(tmp_path, monkeypatch, file, old, new, changed):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lab").mkdir()
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    before = fingerprints("lab:Net")
    assert old in FILES[file]
    (tmp_path / file).write_bytes(FILES[file].replace(old, new).encode())
    after = fingerprints("lab:Net")
    assert [name for name in before.keys() & after.keys() if before[name] != after[name]] == [changed] * bool(changed)


def test_a_notebooks_cell_counts_as_its_module(monkeypatch):
    monkeypatch.setitem(sys.modules, "notebook", notebook := types.ModuleType("notebook"))

    def after_running(cell):
        monkeypatch.setitem(linecache.cache, "<cell>", (len(cell), None, cell.splitlines(keepends=True), "<cell>"))
        exec(compile(cell, "<cell>", "exec"), vars(notebook))
        return fingerprints("notebook:Net")["notebook:Net"]

    cell = "class Net:\n    def __call__(self, x):\n        return x\n"
    assert after_running(cell) == after_running(cell + "Net()\n") != after_running(cell.replace("return x", "return 0"))
