"""Print docs/methods.md from the methods' docstrings and signatures. `make docs` runs this."""

import inspect
import json

from fedjax_lib import algorithms
from fedjax_lib.experiment.settings import settings_of


def table(settings):
    rows = (f"| `{key}` | {json.dumps(s.default).replace('null', 'none')} | {s.help} |" for key, s in settings.items())
    return "\n".join(["| Key | Default | Meaning |", "|---|---|---|", *rows])


print("# Methods\n\nWritten from the code by `make docs`. Each method has a recipe of its name: `fedjax-lib run NAME`.")
print("`w` is the global model, `v` a client's, `g` a batch's gradient, `S` the cohort and `K` the population.")
shared = settings_of(algorithms.fedavg)
print(f"\n## Settings that most methods share\n\n{table(shared)}")
for name in algorithms.__all__:
    factory = getattr(algorithms, name)
    paper = inspect.getdoc(inspect.getmodule(factory))
    print(f"\n## `{name}`\n\n{inspect.getdoc(factory).partition('Args:')[0].strip()}\n\n{paper}")
    if own := {
        key: s for key, s in settings_of(factory).items() if key not in shared or s.default != shared[key].default
    }:
        print(f"\n{table(own)}")
