"""GLFC against a plain NumPy loop, and its memory, detection and proxy one by one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import KEY, assert_close, distance, play

import fedjax_lib as fj
from fedjax_lib import aggregators, algorithms, datasets, models
from fedjax_lib.algorithms.continual.glfc.exemplars import UNPICKED, herd
from fedjax_lib.algorithms.continual.glfc.gradient_encoder import Encoder
from fedjax_lib.algorithms.continual.glfc.method import compensation

RNG = np.random.default_rng(0)
CLASSES, RATE, MEMORY, STEPS = 6, 1.5, 5, 2
TASK = fj.classification(models.Linear(CLASSES))


def clients_of(first_class):
    """Three clients with two classes each. One of the sizes is short of the memory's share."""
    labels = [first_class + np.arange(size, dtype=np.int32) % 2 for size in (9, 7, 3)]
    return [
        {"x": (2 * np.eye(CLASSES)[y] + 0.4 * RNG.normal(size=(len(y), CLASSES))).astype("f"), "y": y} for y in labels
    ]


TASKS = [clients_of(first) for first in (0, 2, 4)]
WHOLE = [{name: np.concatenate([part[name] for part in parts]) for name in "xy"} for parts in zip(*TASKS, strict=True)]
DATA = datasets.arriving_classes(datasets.from_clients(WHOLE), tasks=3, every=3)
# Client 2 sits out the first change of task, and client 0 the second.
COHORTS = [[0, 1], [1, 2], [2, 0], [0, 1], [2, 0], [1, 2], [1, 2], [0, 2]]


def one_round(algorithm, state, cohort):
    return play(algorithm, DATA.at(state.round), [cohort], state, steps=STEPS, chunk_width=2)


def states_of(algorithm):
    states = [algorithm.init(KEY, DATA)]
    for cohort in COHORTS:
        states.append(one_round(algorithm, states[-1], cohort))
    return states


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


def herded(features, picks):
    unit, chosen = features / np.linalg.norm(features, axis=1, keepdims=True), []
    for j in range(1, min(picks, len(unit)) + 1):
        gaps = np.linalg.norm(unit.mean(axis=0) - (unit[chosen].sum(axis=0) + unit) / j, axis=1)
        gaps[chosen] = np.inf
        chosen.append(int(np.argmax(gaps < gaps.min() + 1e-6)))
    return chosen


def reference(w, jump):
    """GLFC without the proxy, with a head that really grows. `w` is the kernel with the bias as its last row."""

    def logits(w, x):
        return np.c_[x, np.ones(len(x))] @ w

    lists, entropies, last_data, old, latest, detections = [{}, {}, {}], {}, {}, None, None, []
    for index, cohort in enumerate(COHORTS):
        task = index // 3
        classes, detected, returned = 2 * task + 2, set(), []
        for k, client in enumerate(TASKS[task]):
            p = np.exp(logits(w[:, :classes], client["x"]))
            p /= p.sum(axis=1, keepdims=True)
            entropy = -(p * np.log(p)).sum(axis=1).mean()
            if entropy - entropies.get(k, np.inf) >= jump:
                detected.add(k)
                x, y = last_data[k]["x"], last_data[k]["y"]
                lists[k] |= {c: x[y == c][herded(x[y == c], MEMORY)] for c in np.unique(y)}
                lists[k] = {c: rows[: MEMORY // len(lists[k])] for c, rows in lists[k].items()}
            entropies[k], last_data[k] = entropy, client
        for k in cohort:
            x = np.concatenate([TASKS[task][k]["x"], *lists[k].values()])
            y = np.concatenate([TASKS[task][k]["y"], *(np.full(len(rows), c) for c, rows in lists[k].items())])
            v, labels, teacher = w.copy(), np.eye(classes)[y], latest if k in detected else old
            for _ in range(STEPS):
                outputs, weights = sigmoid(logits(v[:, :classes], x)), np.ones(len(y))
                errors, is_old = 1 - outputs[np.arange(len(y)), y], np.isin(y, list(lists[k]))
                for group in (is_old, ~is_old) if lists[k] else ():
                    weights[group] = errors[group] / errors[group].mean()
                slope = weights[:, None] * (outputs - labels)
                if teacher is not None:
                    slope = (slope + outputs - np.c_[sigmoid(logits(teacher, x)), labels[:, teacher.shape[1] :]]) / 2
                v[:, :classes] -= RATE * np.c_[x, np.ones(len(x))].T @ slope / slope.size
            returned.append(v)
        detections.append(len(detected & set(cohort)))
        old, w = latest if detections[-1] else old, np.mean(returned, axis=0)
        latest = w[:, :classes]
    return w, lists, detections


def matrix(params):
    return np.vstack([params["head"]["kernel"], params["head"]["bias"]]).astype(float)


@pytest.fixture(scope="module")
def plain():
    return states_of(algorithms.glfc(TASK, RATE, memory_size=MEMORY, entropy_jump=0.3, proxy=False))


@pytest.fixture(scope="module")
def proxied():
    settings = {"proxy_capacity": 3, "prototype_steps": 5, "rebuild_iterations": 60, "boundaries": (3, 6)}
    task = fj.classification(models.Linear(CLASSES), convolution="native")
    algorithm = algorithms.glfc(task, RATE, memory_size=MEMORY, watchers="cohort", **settings)
    return algorithm, states_of(algorithm)


def test_three_tasks_match_numpy(plain):
    w, lists, detections = reference(matrix(plain[0].params), jump=0.3)
    assert [int(state.metrics["detections"]) for state in plain[1:]] == detections == [0, 0, 0, 2, 0, 0, 2, 0]
    assert_close(matrix(plain[-1].params), w, 1e-4)
    for k, expected in enumerate(lists):
        memory = fj.trees.take(plain[-1].clients["exemplars"], k)
        assert list(np.flatnonzero(memory.classes)) == list(expected) == [0, 1, 2, 3]
        in_order = np.lexsort((memory.ranks[: memory.size], memory.labels[: memory.size]))
        rows = [
            DATA.at(r).first_row(DATA.at(r).train, k) + p for p, r in zip(memory.positions, memory.rounds, strict=True)
        ]
        assert_close(DATA.train.examples["x"][np.array(rows)[in_order]], np.concatenate(list(expected.values())))


def test_the_memory_is_shared_equally_and_never_overfull(plain):
    sizes = [list(np.sum(state.clients["exemplars"].ranks != UNPICKED, axis=1)) for state in plain]
    assert (sizes[3], sizes[4], sizes[7]) == ([0, 0, 0], [4, 4, 3], [4, 4, 4])


def test_bystanders_get_one_model_and_the_cohort_three(plain):
    model = 4 * (CLASSES + 1) * CLASSES + CLASSES
    assert int(plain[-1].metrics["bytes_down"]) == 2 * (3 * model + CLASSES) + model


def test_classes_that_have_not_arrived_are_never_predicted(proxied):
    algorithm, states = proxied
    predicted = algorithm.task.predict(algorithm.global_model(states[3]), TASKS[2][0]).argmax(axis=1)
    assert set(predicted.tolist()) <= {0, 1}
    assert_close(matrix(states[3].params)[:, 2:], matrix(states[0].params)[:, 2:], 1e-7)


def test_herding_matches_numpy_and_starts_nearest_the_mean():
    features, labels = RNG.normal(size=(30, 4)) + 1, np.repeat([0, 2, -1, 3], [14, 9, 4, 3])
    ranks = np.asarray(herd(jnp.asarray(features), labels == jnp.arange(4)[:, None], 5))
    assert (ranks[labels == -1] == UNPICKED).all()
    for c in (0, 2, 3):
        own, picks = features[labels == c], min(5, np.sum(labels == c))
        assert list(np.argsort(ranks[labels == c])[:picks]) == herded(own, 5)
        assert np.sum(ranks[labels == c] != UNPICKED) == picks
        unit = own / np.linalg.norm(own, axis=1, keepdims=True)
        assert ranks[labels == c].argmin() == np.linalg.norm(unit - unit.mean(axis=0), axis=1).argmin()


def test_weights_average_one_in_each_group():
    errors, is_old, mask = jnp.array([0.1, 0.3, 0.2, 0.6, 0.9]), jnp.arange(5) < 2, jnp.arange(5) < 4
    assert_close(compensation(errors, is_old, mask)[:4], np.array([0.5, 1.5, 0.5, 1.5]))
    assert_close(compensation(errors, is_old & False, mask)[:4], errors[:4] / 0.3)
    assert_close(compensation(errors * ~is_old, is_old, mask)[:4], np.array([1, 1, 0.5, 1.5]))


def test_a_gradient_gives_away_its_label_and_its_image():
    digits = datasets.load("digits").train
    images, labels = digits["x"][:30], digits["y"][:30]

    @jax.jit
    def leak():
        encoder = Encoder.of(jnp.uint32(1), images[0], 10, "native")
        gradients = jax.vmap(encoder.gradient)(images, labels)
        start = jax.random.normal(KEY, images[0].shape)
        return jax.vmap(encoder.label)(gradients), encoder.rebuild(fj.trees.take(gradients, 0), start, 250)

    read, rebuilt = leak()
    assert list(read) == list(labels)
    assert rebuilt.shape == (20, 8, 8, 1)
    assert np.abs(rebuilt - images[0]).max() < 0.05


def test_the_proxy_rebuilds_each_clients_typical_examples(proxied):
    rebuilt = proxied[1][4].server["rebuilt"]
    assert (rebuilt.count, {*rebuilt.labels[::2].tolist()}) == (3, {2, 3})
    # There is room for both clients' first gradient, and for one second.
    for samples, client, label in zip(rebuilt.samples, (0, 1, 0), rebuilt.labels, strict=True):
        own = TASKS[1][client]["x"][TASKS[1][client]["y"] == label]
        gaps = np.linalg.norm(own - samples[-1], axis=1)
        assert gaps.argmin() == herded(own, 1)[0]
        assert 0.01 < gaps.min() < 0.3  # Perturbed, and still alike.


def test_gradients_travel_only_when_a_client_meets_a_new_task(proxied):
    metrics = [state.metrics for state in proxied[1][1:]]
    # Without watching, client 2 and then client 0 learn of a task a round late.
    assert [int(each["prototypes"]) for each in metrics] == [0, 0, 0, 4, 2, 0, 4, 2]
    gradient = fj.trees.size_in_bytes(Encoder.of(1, TASKS[0][0]["x"][0], CLASSES).params)
    assert int(metrics[3]["bytes_up"]) - int(metrics[2]["bytes_up"]) == 4 * gradient
    assert int(metrics[2]["bytes_up"]) < gradient


def test_the_old_model_is_the_best_on_the_proxys_samples_not_the_last(proxied):
    algorithm, states = proxied
    good = states[6]
    assert good.server["best_score"] == 1
    flipped = good.replace(round=jnp.int32(5), params=fj.trees.scale(good.params, -10))
    bad = one_round(algorithm, flipped, [0, 1])
    assert bad.metrics["proxy_accuracy"] < 1
    assert distance(bad.server["best"], good.server["best"]) == 0

    moved_on = one_round(algorithm, bad, [0, 1])
    assert distance(moved_on.server["previous"], good.server["best"]) == 0
    assert moved_on.server["best_score"] == moved_on.metrics["proxy_accuracy"]
    assert distance(moved_on.server["best"], algorithm.global_model(moved_on)) == 0


def test_a_late_detection_keeps_the_old_model(proxied):
    algorithm, states = proxied
    assert states[5].metrics["detections"] == 1
    assert distance(states[5].server["previous"], algorithm.global_model(states[3])) == 0


TOKENS = datasets.from_clients([{"x": np.ones((2, 3), np.int32), "y": np.zeros(2, np.int32)}])


@pytest.mark.parametrize(
    ("task", "settings", "data", "message"),
    [
        (TASK, {"memory_size": 0}, DATA, "memory_size"),
        (TASK, {"distillation": 1.5}, DATA, "distillation"),
        (TASK, {"boundaries": [3, -1]}, DATA, "boundaries"),
        (TASK, {"watchers": "some"}, DATA, "watchers"),
        (TASK, {"aggregator": aggregators.median()}, DATA, "does not cover the statistics"),
        (TASK, {}, fj.on_host(DATA), 'watchers="cohort"'),
        (TASK, {}, TOKENS, "proxy=True"),
        (fj.classification(models.Linear(1)), {}, DATA, "one output a class"),
        (fj.Task(TASK.init, TASK.loss), {}, DATA, "predict and features and head"),
    ],
)
def test_bad_settings_are_refused(task, settings, data, message):
    with pytest.raises(fj.UsageError, match=message):
        algorithms.glfc(task, **settings).init(KEY, data)
