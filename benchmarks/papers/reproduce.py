"""Run reproductions and print their tables; without a name, list them.

Every run is stored, so the same command continues after an interruption, or prints the table again.
"""

import argparse
import dataclasses
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from declarations import REPRODUCTIONS
from scores import table

import fedjax_lib as fj

OUT = Path(__file__).resolve().parents[1] / "out" / "papers"


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    """The options, with `words` parted into the chosen rows of each reproduction and the changes to them."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", metavar="NAME|KEY=VALUE", help="reproductions, and settings for all rows")
    parser.add_argument("--rows", nargs="+", default=["*"], metavar="PATTERN", help="only these, such as 'fedavg*'")
    parser.add_argument("--seeds", type=int, help="in place of the declared number")
    parser.add_argument("--tune", action="store_true", help="choose each row's settings again, on validation data")
    parser.add_argument("--out", type=Path, default=OUT, help="where the runs are stored")
    options = parser.parse_intermixed_args(arguments)
    options.changes = dict(word.split("=", 1) for word in options.words if "=" in word)
    options.labels = {}
    for name in (word for word in options.words if "=" not in word):
        if name not in REPRODUCTIONS:
            parser.error(f"There is no reproduction {name!r}. Without a name, the command lists them.")
        labels = REPRODUCTIONS[name].labels
        options.labels[name] = [label for label in labels if any(fnmatchcase(label, each) for each in options.rows)]
        if not options.labels[name]:
            parser.error(f"--rows matches no row of {name}, which has: {'; '.join(labels)}")
    chosen = [label for labels in options.labels.values() for label in labels]
    for pattern in options.rows if chosen else ():
        if not any(fnmatchcase(label, pattern) for label in chosen):
            parser.error(f"--rows {pattern} matches no row of {', '.join(options.labels)}. Settings go before --rows.")
    return options


def reproduce(name: str, options: argparse.Namespace) -> None:
    reproduction = REPRODUCTIONS[name]
    if options.seeds is not None:
        reproduction = dataclasses.replace(reproduction, seeds=options.seeds)
    tune = options.tune or not reproduction.is_tuned
    studies = {
        label: reproduction.play(label, options.out / name, options.changes, tune) for label in options.labels[name]
    }
    runs = {label: study.runs[label] for label, study in studies.items()}
    notes = dict.fromkeys(note for study in studies.values() for note in study.notes)
    print(f"\n{name}: {reproduction.claim}\n", table(runs, reproduction.scores), "", *notes, sep="\n", flush=True)


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    if not options.labels:
        for name, reproduction in REPRODUCTIONS.items():
            print(f"{name:22}{len(reproduction.rows):3} rows  {reproduction.claim}")
    for name in options.labels:
        try:
            reproduce(name, options)
        except fj.UsageError as error:
            raise SystemExit(f"{name}: {error}") from None


if __name__ == "__main__":
    fj.use_all_cores()
    main()
