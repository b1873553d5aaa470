"""FairFed's model."""

from fedjax_lib import models


def logistic() -> models.Linear:
    """One logit, where `linear` has one for each class."""
    return models.Linear(1)
