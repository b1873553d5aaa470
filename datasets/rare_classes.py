"""Whether a class is rare, and which of two a study is looking for."""

import numpy as np

from fedjax_lib.datasets.source import Source
from fedjax_lib.datasets.spelling import ANSWERS, bare_name

_MOST_IMBALANCE = 4
_FEW_CLASSES = 10


def is_imbalanced(labels: np.ndarray) -> bool:
    """Whether a model could neglect a class and keep its accuracy. Among many classes, some are always rare."""
    counts = np.unique(labels, return_counts=True)[1]
    if len(counts) > _FEW_CLASSES:
        return bool(2 * counts.max() > counts.sum())
    return bool(counts.max() > _MOST_IMBALANCE * counts.min())


def positive_class(source: Source) -> int:
    """Of two classes, the one that says yes, or else one that is far the rarer, or else the second."""
    if not source.has_labels or source.classes != 2 or source.class_names is None:
        return 1
    answers = [ANSWERS.get("0" if name == "-1" else bare_name(name)) for name in source.class_names]
    if set(answers) == {False, True}:
        return answers.index(True)
    if source.undeclared is None:  # Such data may be private, and then no row has a say.
        return 1
    first, second = (np.count_nonzero(source.train["y"] == label) for label in (0, 1))
    return 0 if 2 * first < second else 1
