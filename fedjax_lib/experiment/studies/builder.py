"""Building a study's methods before any is run, so that a setting is refused early."""

from functools import cache

import jax

from fedjax_lib.core.data import FederatedData
from fedjax_lib.core.round.algorithm import Algorithm
from fedjax_lib.datasets.source import Source
from fedjax_lib.errors import UsageError
from fedjax_lib.experiment.building.federation import Federations
from fedjax_lib.experiment.building.methods import build_algorithm
from fedjax_lib.experiment.config.request import Request, Tables
from fedjax_lib.experiment.config.schema import Config
from fedjax_lib.experiment.config.validation import validate
from fedjax_lib.experiment.stored.warm_start import WarmStart


class Builder:
    """Builds what requests describe. It holds the latest data, so that the next request need not divide it again."""

    def __init__(self, federations: Federations | None = None) -> None:
        self._federations = federations or Federations()
        self._warm_start = cache(WarmStart)
        self._held: FederatedData | None = None

    def federation(self, request: Request) -> tuple[Source, FederatedData]:
        source, self._held = self._federations.of(validate(request))
        return source, self._held

    def build(self, request: Request) -> tuple[Config, Algorithm]:
        config = validate(request)
        source, self._held = self._federations.of(config)
        return config, build_algorithm(config, source, self._held)

    def check_start(self, request: Request) -> None:
        """Refuse first weights that do not fit."""
        config = validate(request)
        if config.model.start_from is not None:
            start = self._warm_start(config.model.start_from)
            source, self._held = self._federations.of(config, start.encoding)
            start.params_for(build_algorithm(config, source, self._held), self._held, jax.random.key(config.seed))

    def accepts(self, request: Request, settings: Tables) -> bool:
        """Whether the method can be built with some further settings."""
        try:
            self.build(request.overridden(settings))
        except UsageError:
            return False
        return True
