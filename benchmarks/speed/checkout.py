"""Importing this makes `fedjax_lib` importable from the checkout, where it is not installed."""

import importlib.util
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
if importlib.util.find_spec("fedjax_lib") is None:
    sys.path.append(str(ROOT))
    # The checkout keeps `algorithms/` and `datasets/` beside the package.
    importlib.import_module("fedjax_lib").__path__.append(str(ROOT))
