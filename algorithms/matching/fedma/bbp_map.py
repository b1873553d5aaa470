"""BBP-MAP: which of the clients' units are the same. Yurochkin et al., arXiv 1905.12022.

Global units are drawn around a prior mean, a Beta-Bernoulli process decides which of them a client has, and the
client sees them with noise. The most probable assignment is sought one client at a time.
"""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import fedjax_lib as fj
from fedjax_lib.algorithms.matching.fedma.assignment import assign

Popularity = Literal["paper", "code"]
_POPULARITY_CAP = 10
_LARGEST_GAIN = 1e30


class Prior(NamedTuple):
    """The model of the units. `fedma` explains each field."""

    gamma: fj.Scalar
    noise_variance: fj.Scalar = 1.0
    variance: fj.Scalar = 1.0
    mean: fj.Scalar = 0.0
    popularity: Popularity = "paper"

    def posterior(self, sums: jax.Array, counts: jax.Array) -> tuple[jax.Array, jax.Array]:
        """For global units with these members: their means times their precisions, and their precisions."""
        return self.mean / self.variance + sums / self.noise_variance, 1 / self.variance + counts / self.noise_variance


def gains(units: jax.Array, sums: jax.Array, counts: jax.Array, clients: fj.Scalar, prior: Prior) -> jax.Array:
    """Twice the gain in log-posterior of putting each of a client's `units` into each slot.

    A slot holds the sum and the count of other clients' units. The `r`-th empty slot is the `r`-th new unit.
    """
    weighted, precision = prior.posterior(sums, counts)
    units = units / prior.noise_variance
    norms = jnp.sum(weighted**2, axis=1)
    joined = norms + 2 * jnp.matmul(units, weighted.T, precision="highest") + jnp.sum(units**2, axis=1)[:, None]
    fit = joined / (precision + 1 / prior.noise_variance) - norms / precision

    is_paper = prior.popularity == "paper"
    members = jnp.clip(counts, 1, None if is_paper else _POPULARITY_CAP)
    popularity = (2 if is_paper else 1) * jnp.log(members / jnp.maximum(clients - members, 1))
    novelty = 2 * jnp.log(prior.gamma / clients / jnp.maximum(jnp.cumsum(counts == 0), 1))
    return fit + jnp.where(counts > 0, popularity, novelty)


def match(units: jax.Array, present: jax.Array, slots: int, prior: Prior, sweeps: int, key: fj.Key) -> jax.Array:
    """The slot of each unit, for `units` of shape (clients, width, features). Absent clients get `slots`.

    Clients join in order. Each sweep then takes them out and assigns them again, in random order. A sweep that
    changes nothing is the last, because further ones would change nothing either.
    """
    units = lax.stop_gradient(units)
    clients = present.sum()
    prior = Prior._make((*lax.stop_gradient(prior[:-1]), prior.popularity))

    def reassign(client: jax.Array, found: _Found) -> _Found:
        before = found.assignments[client]
        own = units[client]
        rest = found.adding(own, before, -1)
        after = _best_slots(gains(own, rest.sums, rest.counts, clients, prior), rest.counts == 0)
        shared = rest.counts.at[jnp.stack([before, after])].get(mode="fill", fill_value=0) > 0
        return rest.adding(own, after)._replace(
            assignments=found.assignments.at[client].set(after),
            changed=found.changed | jnp.any((before != after) & shared),
        )

    def sweep(carry: tuple[jax.Array, _Found]) -> tuple[jax.Array, _Found]:
        index, found = carry
        ranks = jnp.where(index == 0, 0, jax.random.uniform(jax.random.fold_in(key, index), present.shape))
        order = jnp.argsort(jnp.where(present, ranks, 1), stable=True)
        joining = index == 0
        first = joining.astype(clients.dtype)
        found = found._replace(changed=joining)
        return index + 1, lax.fori_loop(first, clients, lambda turn, found: reassign(order[turn], found), found)

    founder = present.argmax()
    places = jnp.arange(units.shape[1], dtype=jnp.int32)
    found = _Found(
        assignments=jnp.full(units.shape[:2], slots, jnp.int32).at[founder].set(places),
        sums=jnp.zeros((slots, units.shape[2]), units.dtype),
        counts=jnp.zeros(slots, jnp.int32),
        changed=clients > 1,
    ).adding(units[founder], places)
    _, found = lax.while_loop(lambda now: (now[0] <= sweeps) & now[1].changed, sweep, (jnp.zeros((), int), found))
    return found.assignments


class _Found(NamedTuple):
    assignments: jax.Array
    sums: jax.Array
    counts: jax.Array
    changed: jax.Array

    def adding(self, units: jax.Array, slots: jax.Array, times: int = 1) -> "_Found":
        """Each unit has a slot of its own, or one past the last."""
        sums = self.sums.at[slots].add(times * units, mode="drop", unique_indices=True)
        return self._replace(sums=sums, counts=self.counts.at[slots].add(times, mode="drop"))


def _best_slots(gains: jax.Array, free: jax.Array) -> jax.Array:
    """A slot of its own for each row, with the largest total gain."""
    # The solver's loops end only for finite costs, and weights near divergence have infinite squares.
    slots = assign(-jnp.clip(jnp.nan_to_num(gains), -_LARGEST_GAIN, _LARGEST_GAIN))
    # New units gain the same in any order. A fixed one keeps rounding from choosing it.
    in_order = jnp.argsort(~free, stable=True).astype(jnp.int32)[jnp.cumsum(free[slots]) - 1]
    return jnp.where(free[slots], in_order, slots)
