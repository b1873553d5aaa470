"""The record of the rounds that were really played. It is part of the state, and so of every checkpoint."""

import jax
import jax.numpy as jnp

from fedjax_lib.core.base import trees
from fedjax_lib.core.base.indexing import add_at
from fedjax_lib.core.base.types import Record
from fedjax_lib.core.data import NOBODY
from fedjax_lib.privacy import accounting
from fedjax_lib.privacy.accounting import Amplification, Terms

_ROWS = 16


class PrivacyLedger(Record):
    """Rounds are counted by their terms, and those without amplification are charged to the clients that took part.

    Attributes:
        terms: A row for each sampling and noise that has been used. A round that finds no row is not amplified.
        rounds: The rounds of each row.
        played: All rounds.
        exposure: Each client's sum of `(sensitivity / deviation)^2` over its rounds without amplification.
    """

    terms: Terms
    rounds: jax.Array
    played: jax.Array
    exposure: jax.Array

    @classmethod
    def blank(cls, clients: int) -> "PrivacyLedger":
        terms = Terms(*(jnp.zeros(_ROWS, jnp.float32 if type(each) is float else jnp.int32) for each in Terms()))
        return cls(terms, jnp.zeros(_ROWS, jnp.int32), jnp.zeros((), jnp.int32), jnp.zeros(clients, jnp.float32))

    def has_only(self, terms: Terms) -> jax.Array:
        """Whether all rounds so far were on these terms."""
        return jnp.sum(self.rounds, where=self._rows_of(terms)) == self.played

    def charged(self, terms: Terms, clients: jax.Array, shares: jax.Array, released: jax.Array) -> "PrivacyLedger":
        """The ledger after a round, if it was `released`. `shares` are its members' squared sensitivities."""
        self, terms = jax.lax.stop_gradient((self, trees.cast_like(terms, self.terms)))
        open_rows = self._rows_of(terms) | (self.rounds == 0)
        row = jnp.where(released & open_rows.any(), open_rows.argmax(), NOBODY)
        amplified = (terms.amplification != Amplification.NONE) & open_rows.any()
        exposed = jnp.where(released & ~amplified & (shares > 0), clients, NOBODY)
        return PrivacyLedger(
            trees.put(self.terms, row, terms),
            self.rounds.at[row].add(1, mode="drop"),
            self.played + released,
            add_at(self.exposure, exposed, shares.astype(jnp.float32) / terms.noise**2),
        )

    def epsilon(self, delta: float) -> float:
        """What has been spent, for the client that has spent most."""
        ledger = jax.device_get(self)
        rows = map(Terms._make, zip(*(column.tolist() for column in ledger.terms), strict=True))
        rounds = {terms: n for terms, n in zip(rows, ledger.rounds.tolist(), strict=True) if terms.amplification}
        return accounting.epsilon(rounds, float(ledger.exposure.max()), delta)

    def _rows_of(self, terms: Terms) -> jax.Array:
        return jnp.stack(jax.tree.map(jnp.equal, self.terms, trees.cast_like(terms, self.terms))).all(axis=0)
