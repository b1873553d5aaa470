"""Record some rounds of `simulate`, with their batches, for the PyTorch loop to replay."""

import jax
import jax.numpy as jnp
import numpy as np
from contenders import ours

import fedjax_lib as fj
from fedjax_lib import datasets, samplers


def record(workload):
    """The start, each round's clients and their orders of examples, and the end."""
    clients = workload.clients()
    key = jax.random.key(0)
    algorithm, start, data = ours.start(workload, clients)
    end, _ = fj.simulate(
        algorithm, start, data, rounds=workload.rounds, cohort_size=workload.cohort, batch_size=workload.batch, key=key
    )
    places = datasets.from_clients([{"place": np.arange(size)} for size in workload.sizes])
    template = fj.make_cohort(places, range(workload.cohort), batch_size=workload.batch, key=key)

    def order_of(client, key):
        def note(carry, batch):
            step, order = carry
            return step + 1, order.at[step].set(jnp.where(batch["mask"], batch["place"], -1))

        blank = jnp.full((-(-max(workload.sizes) // workload.batch), workload.batch), -1)
        return fj.Client(client, key, 0, {}, places).train(note, (0, blank), template.work)[1].ravel()

    @jax.jit
    def round_of(index):
        participation = template.redraw(samplers.uniform(), start.replace(round=index)).participation(index)
        return participation.clients, jax.vmap(order_of)(participation.clients, participation.keys)

    cohorts, orders = zip(*(round_of(jnp.int32(index)) for index in range(workload.rounds)), strict=True)
    weights = {
        jax.tree_util.keystr(path, simple=True, separator="/"): np.array(leaf)
        for path, leaf in jax.tree.leaves_with_path({"start": start.params, "end": end.params})
    }
    return {**weights, "cohorts": np.array(cohorts), "orders": np.array(orders)}
