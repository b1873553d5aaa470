"""BPDA. Black-box Probe for Unsupervised Domain Adaptation without Model Transferring, arXiv 2107.10174."""

from collections.abc import Sequence
from functools import partial
from typing import Unpack

import jax
import numpy as np

import fedjax_lib as fj
from fedjax_lib import checks, samplers
from fedjax_lib.algorithms.baselines.local import local
from fedjax_lib.algorithms.splitting.bpda.black_boxes import Query, accuracy_of_clients, ask_clients, ask_functions
from fedjax_lib.algorithms.splitting.bpda.probes import Perturbation, Public, check_public, public_inputs
from fedjax_lib.algorithms.splitting.bpda.rounds import probing
from fedjax_lib.algorithms.splitting.bpda.target_party import needing_no_labels
from fedjax_lib.core.base.compiling import Program


@fj.tunable("distillation_rate", "refinement_rate")
def bpda(
    task: fj.Task,
    learning_rate: fj.Rate = fj.DEFAULT_RATE,
    *,
    queries: Sequence[Query] = (),
    source_rounds: int = 10,
    public: Public = "noise",
    public_examples: int | None = None,
    votes: bool = False,
    distillation_rate: fj.Scalar = 1e-3,
    refinement_rate: fj.Scalar = 1e-4,
    adversarial_steps: int = 20,
    adversarial_step_size: fj.Scalar = 0.025,
    adversarial_radius: fj.Scalar = 0.5,
    **options: Unpack[fj.LocalOptions],
) -> fj.Algorithm:
    """A target with no labels learns from source models that it can only query, and only about public inputs.

    With `q = softmax(c(h(x)))` the target's model, its rounds take turns, each for the cohort's epochs or steps:

        distil   on the public x:      minimise KL(mean of the sources' answers to x || q)
        refine   on the target's x:    minimise mean Ent(q) - Ent(mean q), with the head c frozen

    Before each distillation but the first, distributionally adversarial training (DAT) moves every public batch
    towards a batch of the target's, by signed steps down `MMD^2(h(x), h(x_target))`. So `C` cycles take `2 C + 2`
    rounds. The target's examples are those of the held-out clients, or of all clients if none is held out. Moved inputs
    carry information about them, so this is no privacy guarantee.

    Without `queries` the clients are the sources, and first train a model each. The report then has "direct_accuracy":
    what querying them about the target's test examples would score. It always has "label_share_0" and so on, the share
    of the last answers that chose each class. The metric "queries" counts the rows answered.

    Travels: public inputs to the sources; their probabilities back. In a round that refines, nothing.
    Clients keep: their own models, if they are the sources.
    Server holds: as the target, its model, its unlabelled examples and the public inputs.
    Departures: the procedure is our reading of the paper's abstract.

    Args:
        learning_rate: The step size with which the clients train the source models.
        queries: The sources, as functions from a NumPy array of inputs to class probabilities. They run on the host.
        source_rounds: Without `queries`, the rounds of the sources' training.
        public: A data set's name, or "noise" that is uniform from 0 to 1; in Python also `{"x": x}`, stored as the data
            is. Images are resized to the data's. DAT keeps within the range of these inputs.
        public_examples: Uses a random sample of so many. By default all, or as much noise as the largest client has.
        votes: Averages each source's likeliest class in place of its probabilities.
        distillation_rate: The step size of Adam in distilling.
        refinement_rate: The step size of Adam in refining.
        adversarial_steps: The steps of DAT. At 0 the public inputs stay as they are.
        adversarial_step_size: How far one step moves an input.
        adversarial_radius: How far all steps may move it.
    """
    sources = local(task, learning_rate, **options).method
    if not isinstance(queries, Sequence) or not all(map(callable, queries)):
        raise fj.UsageError(f"queries must be a list of functions, one a source; got {queries!r:.60}.")
    unused = list(options) if isinstance(learning_rate, fj.DefaultRate) else ["learning_rate", *options]
    if queries and unused:
        raise fj.UsageError(f"{unused[0]} must be left out: it trains the sources, and queries gives trained ones.")
    task.require("predict", "features", "head")
    check_public(public)
    checks.count("source_rounds", source_rounds)
    checks.count("public_examples", 1 if public_examples is None else public_examples)
    checks.number("distillation_rate", distillation_rate, at_least=0)
    checks.number("refinement_rate", refinement_rate, at_least=0)
    checks.count("adversarial_steps", adversarial_steps, at_least=0)
    checks.number("adversarial_step_size", adversarial_step_size, at_least=0)
    checks.number("adversarial_radius", adversarial_radius, at_least=0)
    ask = partial(ask_functions, queries, votes) if queries else partial(ask_clients, task, votes)
    dat = Perturbation(adversarial_steps, adversarial_step_size, adversarial_radius)
    direct_accuracy = Program(partial(accuracy_of_clients, task, votes))

    def report(state: fj.State, data: fj.FederatedData) -> dict[str, float]:
        figures = {f"label_share_{label}": share for label, share in enumerate(state.server["label_shares"].tolist())}
        can_score = not queries and data.test is not None and _has_target(data.test, data)
        return figures | ({"direct_accuracy": direct_accuracy(state, data)} if can_score else {})

    def add_public(state: fj.State, data: fj.FederatedData, key: fj.Key) -> fj.State:
        if data.storage != "replicated":
            raise fj.UsageError("The target needs all its examples on one device: not sharded, and not on the host.")
        if not _has_target(data.train, data):
            raise fj.UsageError("The held-out clients are the target, and have no training examples. Hold out others.")
        return state.with_server(public=public_inputs(public, public_examples, data, fj.derive(key, fj.Purpose.SERVER)))

    method = probing(needing_no_labels(task), ask, dat, distillation_rate, refinement_rate)
    adapting = method.extend(sampler=samplers.everyone(), report=report, prepare=add_public).build("bpda")
    if queries:
        return adapting

    def refuse_early(state: fj.State, data: fj.FederatedData, key: fj.Key) -> fj.State:
        jax.eval_shape(lambda: adapting.init(key, data))
        return state

    def start_adapting(state: fj.State, data: fj.FederatedData, key: fj.Key) -> fj.State:
        return adapting.init(key, data).replace(clients=state.clients)

    training = sources.extend(sampler=samplers.everyone(), prepare=refuse_early).build("bpda")
    return fj.staged("bpda", [fj.Stage(training, source_rounds), fj.Stage(adapting, enter=start_adapting)])


def _has_target(split: fj.Split, data: fj.FederatedData) -> bool:
    return checks.is_traced(split.offsets) or bool(np.diff(split.offsets)[-data.held_out :].any())
