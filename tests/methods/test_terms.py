"""MOON, FedProc and FedNTD against NumPy, and their terms as parts of other methods."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import assert_close, distance, labelled_clients, play, quadratic

import fedjax_lib as fj
from fedjax_lib import aggregators, algorithms, datasets, models, terms
from fedjax_lib.terms import formulas

# Client 0 alone holds class 2, and client 1 holds only class 0.
CLIENTS = [
    {"x": client["x"], "y": np.array(labels, np.int32)}
    for client, labels in zip(labelled_clients((5, 2, 4)), ([0, 1, 2, 2, 1], [0, 0], [1, 0, 1, 1]), strict=True)
]
DATA, SIZES = datasets.from_clients(CLIENTS), np.array([5, 2, 4])
COHORTS, RATE, STEPS = [[1, 2], [0, 1], [2, 1]], 0.3, 2
START = np.random.default_rng(0).normal(size=(7, 3)).astype(np.float32)


def features(w, batch, xp=np):
    return xp.tanh(batch["x"] @ w[:4])


def logits(w, batch, xp=np):
    return features(w, batch, xp) @ w[4:]


def log_softmax(z, xp=np):
    return z - xp.log(xp.exp(z).sum(axis=-1, keepdims=True))


def cross_entropy(w, batch, xp=np):
    return -log_softmax(logits(w, batch, xp), xp)[xp.arange(len(batch["y"])), batch["y"]]


def cosine(a, b):
    return np.sum(a * b, axis=-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)


def loss_with_parts(w, batch, key):
    return fj.Forward(cross_entropy(w, batch, jnp), None, logits(w, batch, jnp), features(w, batch, jnp))


TASK = fj.Task(
    init=lambda key, batch: jnp.asarray(START),
    loss=loss_with_parts,
    predict=lambda w, batch: logits(w, batch, jnp),
    features=lambda w, batch: features(w, batch, jnp),
)


def descend(w, losses):
    """Gradient descent by central differences, which shares nothing with JAX."""
    nudges = 1e-6 * np.eye(w.size).reshape(-1, *w.shape)
    for _ in range(STEPS):
        w = w - RATE * np.reshape([np.mean(losses(w + h) - losses(w - h)) / 2e-6 for h in nudges], w.shape)
    return w


def averaged(returned, weights=SIZES):
    return np.average(list(returned.values()), axis=0, weights=weights[list(returned)])


def trained(algorithm, cohorts=COHORTS):
    return play(algorithm, DATA, cohorts, steps=STEPS, chunk_width=1)


@pytest.fixture(scope="module")
def fedavg_result():
    return trained(algorithms.fedavg(TASK, RATE)).params


def test_moon_matches_numpy(fedavg_result):
    w, last = START.astype(float), {}
    for cohort in COHORTS:
        for k in cohort:
            batch = CLIENTS[k]
            rivals = np.stack([features(w, batch), features(last.get(k, w), batch)], axis=1)

            def losses(v, batch=batch, rivals=rivals):
                return (
                    cross_entropy(v, batch) - 2 * log_softmax(cosine(features(v, batch)[:, None], rivals) / 0.4)[:, 0]
                )

            last[k] = descend(w, losses)
        w = averaged({k: last[k] for k in cohort})
    state = trained(algorithms.moon(TASK, RATE, mu=2.0, temperature=0.4))
    assert_close((state.params, state.clients["previous"]["params"]), (w, np.stack([last[k] for k in range(3)])))
    assert distance(w, fedavg_result) > 0.01
    assert int(state.metrics["bytes_up"]) == int(state.metrics["bytes_down"]) == 2 * START.nbytes


@pytest.mark.parametrize("settings", [{"horizon": 2}, {"alpha": 0.5, "prototype_weighting": "examples"}])
def test_fedproc_matches_numpy(settings, fedavg_result):
    def prototypes_of(returned):
        found = {}
        for c in range(3):
            held = [features(v, CLIENTS[k])[CLIENTS[k]["y"] == c] for k, v in returned.items() if c in CLIENTS[k]["y"]]
            if held:
                found[c] = np.mean(np.concatenate(held) if "alpha" in settings else [z.mean(0) for z in held], axis=0)
        return found

    w = START.astype(float)
    prototypes = prototypes_of(dict.fromkeys(COHORTS[0], w))
    for t, cohort in enumerate(COHORTS):
        share = settings.get("alpha", 1 - t / 2)

        def losses(v, batch, known=prototypes, share=share):
            scores = {c: cosine(features(v, batch), prototype) / 0.7 for c, prototype in known.items()}
            total = np.log(sum(map(np.exp, scores.values())))
            contrast = np.array([total[i] - scores[y][i] if y in known else 0 for i, y in enumerate(batch["y"])])
            return share * contrast + (1 - share) * cross_entropy(v, batch)

        returned = {k: descend(w, lambda v, k=k: losses(v, CLIENTS[k])) for k in cohort}
        w, prototypes = averaged(returned), prototypes | prototypes_of(returned)
    state = trained(algorithms.fedproc(TASK, RATE, temperature=0.7, **settings))
    assert_close((state.params, state.server["prototypes"]["means"]), (w, np.stack([prototypes[c] for c in range(3)])))
    assert distance(w, fedavg_result) > 0.01


def test_fedproc_first_trains_only_the_body_after_one_extra_exchange():
    algorithm, table = algorithms.fedproc(TASK, RATE), 3 * 3 * 4
    first, second = (trained(algorithm, COHORTS[:rounds]) for rounds in (1, 2))
    assert_close(first.params[4:], START[4:], 0)
    assert distance(first.params[:4], START[:4]) > 0.01
    assert list(first.server["prototypes"]["known"]) == [True, True, False]
    assert int(second.metrics["bytes_up"]) == 2 * (START.nbytes + table + 3 * 4)
    assert int(first.metrics["bytes_up"]) - int(second.metrics["bytes_up"]) == 2 * (table + 3 * 4)
    assert int(first.metrics["bytes_down"]) - int(second.metrics["bytes_down"]) == 2 * START.nbytes


@pytest.mark.parametrize("rescale", [False, True])
def test_fedntd_matches_numpy(rescale, fedavg_result):
    def not_true(v, batch):
        return log_softmax(np.array([np.delete(z, y) for z, y in zip(logits(v, batch), batch["y"], strict=True)]) / 2)

    w = START.astype(float)
    for cohort in COHORTS:

        def losses(v, batch, w=w):
            divergence = np.sum(np.exp(not_true(w, batch)) * (not_true(w, batch) - not_true(v, batch)), axis=1)
            return cross_entropy(v, batch) + 5 * (4 if rescale else 1) * divergence

        w = averaged({k: descend(w, lambda v, k=k: losses(v, CLIENTS[k])) for k in cohort}, np.ones(3))
    # The second task's loss gives no outputs, so the term has to ask for them.
    task = dataclasses.replace(TASK, loss=lambda w, batch, key: cross_entropy(w, batch, jnp)) if rescale else TASK
    assert_close(trained(algorithms.fedntd(task, RATE, beta=5.0, temperature=2.0, rescale=rescale)).params, w)
    assert distance(w, fedavg_result) > 0.01


def test_terms_of_no_weight_leave_fedavg(fedavg_result):
    idle = [terms.model_contrastive(0.0), terms.prototype_contrastive(0.0), terms.not_true_distillation(0.0)]
    assert_close(trained(algorithms.fedavg(TASK, RATE, terms=idle)).params, fedavg_result)


def test_the_formulas_have_their_known_values_and_gradients():
    z, teacher, labels = START[:3], START[3:6], jnp.arange(3)
    value, slope = jax.value_and_grad(lambda z: formulas.two_way_contrast(z, teacher, teacher, 0.5).mean())(z)
    assert_close((value, slope), (np.log(2), np.zeros((3, 3))))

    known, unit = jnp.ones(3, bool), np.eye(3, dtype=np.float32)
    contrast = formulas.prototype_contrast(5 * unit, np.diag([1, 2.0, 3]), known, labels, 1.0)
    assert_close(contrast, np.full(3, np.log(1 + 2 / np.e)))
    slope = jax.grad(lambda z: formulas.prototype_contrast(z, 0 * unit, ~known, labels, 1.0).sum())(0 * z)
    assert_close(slope, np.zeros((3, 3)), 0)

    slope = jax.grad(lambda z: formulas.not_true_divergence(z, teacher, labels, 2.0).sum())(z)
    student, taught = (np.exp(log_softmax(np.where(unit, -np.inf, each / 2))) for each in (z, teacher))
    assert_close(slope, (student - taught) / 2)
    assert_close(formulas.not_true_divergence(z[:, :2], teacher[:, :2], labels % 2, 1.0), np.zeros(3), 0)


@pytest.mark.parametrize(
    ("host", "settings"),
    [
        (algorithms.fedprox, {"mu": 0.0}),
        (algorithms.fednova, {}),
        (algorithms.ditto, {}),
        (algorithms.local_sgd, {"redeal": False}),
    ],
)
def test_the_terms_bring_their_state_to_methods_that_here_equal_fedavg(host, settings, all_terms_result):
    weighting = {} if host is algorithms.local_sgd else {"weighting": "uniform"}
    state = trained(host(TASK, RATE, terms=all_terms(), **weighting, **settings))
    assert_close((state.params, state.server["prototypes"]), all_terms_result)


def all_terms():
    return [terms.model_contrastive(2.0), terms.prototype_contrastive(0.5), terms.not_true_distillation(5.0)]


@pytest.fixture(scope="module")
def all_terms_result(fedavg_result):
    # FedNTD brings its own term, and the other two are added to it.
    state = trained(algorithms.fedntd(TASK, RATE, beta=5.0, terms=all_terms()[:2]))
    assert distance(state.params, fedavg_result) > 0.01
    return state.params, state.server["prototypes"]


def test_a_method_keeps_its_own_statistics_beside_the_prototypes():
    plain, joined = (
        trained(algorithms.centralized(TASK, RATE, momentum=0.5, terms=added))
        for added in ([], [terms.prototype_contrastive(0.0)])
    )
    assert_close((joined.params, joined.server["solver"]), (plain.params, plain.server["solver"]))
    assert joined.server["prototypes"]["known"].all()


def test_two_openings_run_in_turn():
    """FEDL's first gradient includes the term, so it needs the prototypes first. At alpha 1 it spares the head."""
    state = play(algorithms.fedl(TASK, RATE, eta=1.0, terms=[terms.prototype_contrastive(1.0)]), DATA, [[0, 1, 2]])
    assert_close(state.params, play(algorithms.fedproc(TASK, RATE), DATA, [[0, 1, 2]]).params)


def test_a_built_method_can_be_built_again_without_attaching_twice():
    method = algorithms.fedproc(TASK).method
    assert method.build("again").method.reply is method.reply


def test_what_cannot_work_is_refused():
    for factory in (algorithms.moon, algorithms.fedproc, algorithms.fedntd):
        with pytest.raises(fj.UsageError, match="needs the task's"):
            factory(quadratic())
    with pytest.raises(fj.UsageError, match="does not cover the statistics"):
        algorithms.fedproc(TASK, aggregator=aggregators.median())
    with pytest.raises(fj.UsageError, match="terms must be a list"):
        algorithms.fedavg(TASK, terms=terms.model_contrastive())
    targets = datasets.from_clients([{"x": np.ones((2, 4), np.float32), "y": np.ones((2, 3), np.float32)}])
    for factory in (algorithms.fedproc, algorithms.fedntd):
        with pytest.raises(fj.UsageError, match="needs class labels"):
            play(factory(fj.regression(models.Linear(3))), targets, [[0]])
