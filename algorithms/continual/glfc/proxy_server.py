"""GLFC's proxy server, which rebuilds samples of new classes from gradients and scores the global models on them."""

from functools import partial

import jax
import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib import trees
from fedjax_lib.algorithms.continual.glfc.active_classes import binary_cross_entropy, one_hot
from fedjax_lib.algorithms.continual.glfc.exemplars import herd, survey
from fedjax_lib.algorithms.continual.glfc.gradient_encoder import KEPT_ITERATES, Encoder
from fedjax_lib.core.step import views


def prototypes(
    task: fj.Task, model: fj.PyTree, client: fj.Client, places: int, steps: int, rate: fj.Scalar, noise: fj.Scalar
) -> tuple[fj.Batch, jax.Array]:
    """For each of a client's classes the most typical example, perturbed; and how many of the `places` those fill."""
    seen = survey(task, model, client)
    active = model["active"]
    members = seen.members(len(active))
    typical = herd(seen.features, members, 1) == 0
    batch = {**views.prepared(client, views.stored(client, jnp.nonzero(typical, size=places)[0]))}
    batch["mask"] = jnp.ones(places, bool)
    shares = trees.safe_divide(members, members.sum(axis=1, keepdims=True))[fj.labels_of(batch)]
    means, mean_squares = (jnp.matmul(shares, each, precision="highest") for each in (seen.features, seen.features**2))
    spread = jnp.sqrt(jnp.maximum(mean_squares - means**2, 0))

    def loss(x: jax.Array, key: fj.Key) -> jax.Array:
        features = task.infer("features", model, {**batch, "x": x})
        features += (noise * spread * jax.random.normal(key, spread.shape)).reshape(features.shape)
        return binary_cross_entropy(task.from_features(model, features, batch), one_hot(batch, active), active).sum()

    def descend(step: jax.Array, x: jax.Array) -> jax.Array:
        return trees.add(x, jax.grad(loss)(x, fj.derive(client.key, fj.Purpose.METHOD, step)), -rate)

    perturbed = jax.lax.fori_loop(0, steps, descend, batch["x"])
    return {**batch, "x": perturbed}, jnp.minimum(typical.sum(dtype=jnp.int32), places)


class Rebuilt(fj.Record):
    """The proxy's samples: some iterates of each gradient, and its label, in the first `count` places."""

    samples: jax.Array
    labels: jax.Array
    count: jax.Array

    @classmethod
    def none(cls, sample: jax.Array, places: int, iterations: int) -> "Rebuilt":
        samples = jnp.zeros((places, min(KEPT_ITERATES, iterations), *sample.shape), float)
        return cls(samples, jnp.zeros(places, jnp.int32), jnp.zeros((), jnp.int32))

    def renewed(self, encoder: Encoder, inbox: fj.Inbox, iterations: int, key: fj.Key) -> "Rebuilt":
        """The samples of this round's gradients, if any came. Every client's first goes before anyone's second."""
        replies = inbox.rows.statistics
        by_id = jnp.argsort(inbox.cohort.clients)
        gradients = jax.lax.stop_gradient(replies["gradients"])
        counts = replies["prototypes"][by_id]
        sent = jnp.arange(len(self.labels))[:, None] < counts
        turns, senders = jnp.nonzero(sent, size=len(self.labels))
        count = jnp.minimum(sent.sum(dtype=jnp.int32), len(self.labels))

        def rebuild(place: jax.Array, rebuilt: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            gradient = trees.take(gradients, (by_id[senders[place]], turns[place]))
            start = jax.random.normal(fj.derive(key, fj.Purpose.METHOD, place), self.samples.shape[2:])
            return trees.put(rebuilt, place, (encoder.rebuild(gradient, start, iterations), encoder.label(gradient)))

        samples, labels = fj.repeat(count, len(self.labels), rebuild, (self.samples, self.labels))
        return Rebuilt(samples, labels, jnp.where(count > 0, count, self.count))

    def accuracy(self, task: fj.Task, model: fj.PyTree) -> jax.Array:
        """A model's accuracy on the samples; 0 while there are none."""
        predict = partial(task.infer, "predict", jax.lax.stop_gradient(model))
        kept = self.samples.shape[1]

        def add_hits(place: jax.Array, hits: jax.Array) -> jax.Array:
            logits = predict({"x": self.samples[place], "mask": jnp.ones(kept, bool)})
            return hits + jnp.sum(logits.argmax(axis=-1) == self.labels[place], dtype=jnp.int32)

        return trees.safe_divide(fj.repeat(self.count, len(self.labels), add_hits, jnp.int32(0)), self.count * kept)


def with_proxy(
    method: fj.Method, learning_rate: fj.Rate, capacity: int, steps: int, noise: fj.Scalar, iterations: int
) -> fj.Method:
    """`method`, whose "best" model is now the one that scores best on the proxy's samples, and no longer the latest."""
    task = method.task

    def no_samples(setup: fj.Setup) -> Rebuilt:
        if not isinstance(x := setup.data.sample()["x"], jax.Array) or not trees.is_float(x):
            raise fj.UsageError(
                "proxy=True rebuilds inputs by descent, so they must be one array of floats. Set it to False."
            )
        return Rebuilt.none(x[0], capacity, iterations)

    def encoder_of(seed: jax.Array, model: fj.PyTree, data: fj.FederatedData) -> Encoder:
        return Encoder.of(seed, data.sample()["x"][0], len(model["active"]), task.convolution)

    def reply(local: fj.Local, client: fj.Client) -> tuple[fj.Reply, fj.Memory]:
        rate = fj.rate_at(learning_rate, 1, client.round) / 10
        model, rate, spread = jax.lax.stop_gradient((task.join(local.model), rate, noise))
        encoder = encoder_of(local.received["encoder_seed"], model, client.data)
        places = min(capacity, len(model["active"]))

        def encode(_: fj.PyTree) -> dict[str, fj.PyTree]:
            batch, count = prototypes(task, model, client, places, steps, rate, spread)
            return {"gradients": jax.vmap(encoder.gradient)(batch["x"], fj.labels_of(batch)), "prototypes": count}

        blank = jax.tree.map(lambda leaf: jnp.zeros((places, *leaf.shape), leaf.dtype), encoder.params)
        encoded = fj.when(local.scratch["detected"], encode, {"gradients": blank, "prototypes": jnp.int32(0)})
        reply, memory = method.reply(local, client)
        statistics = {**reply.statistics, **encoded}
        # A reply has room for many gradients, and only those that it holds count as sent.
        size = trees.size_in_bytes({**statistics, "gradients": None})
        size += encoded["prototypes"] * trees.size_in_bytes(encoder.params)
        return reply.replace(statistics=statistics, wire_bytes={fj.Role.STATISTICS: size}), memory

    def server_update(state: fj.State, inbox: fj.Inbox) -> fj.State:
        before = state.server
        arrived = inbox.combined.statistics["prototypes"]
        state = method.server_update(state, inbox)
        model = method.global_model(state)
        key = inbox.cohort.server_key(state.round)
        encoder = encoder_of(before["encoder_seed"], model, inbox.cohort.data)
        rebuilt = before["rebuilt"].renewed(encoder, inbox, iterations, key)
        score = rebuilt.accuracy(task, model)
        wins = (arrived > 0) | (score >= before["best_score"])
        best, best_score = trees.select(wins, (model, score), (before["best"], before["best_score"]))
        state = state.with_metrics(proxy_accuracy=score, prototypes=arrived)
        return state.with_server(rebuilt=rebuilt, best=best, best_score=best_score)

    return method.extend(
        server_state={
            "encoder_seed": lambda setup: jax.random.bits(setup.key, dtype=jnp.uint32),
            "rebuilt": no_samples,
            "best_score": lambda _: jnp.zeros((), float),
        },
        broadcast=("encoder_seed",),
        metrics=("prototypes", "proxy_accuracy"),
        channel=method.channel.replace(keep_replies=True),
        reply=reply,
        server_update=server_update,
    )
