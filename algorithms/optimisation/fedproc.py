"""FedProc. Mu et al., Prototypical Contrastive Federated Learning on Non-IID data, arXiv 2109.12273."""

from typing import Unpack

import fedjax_lib as fj
from fedjax_lib.terms.prototypes import PrototypeWeighting, prototype_contrastive


@fj.tunable("learning_rate", temperature="log:0.05:2")
def fedproc(
    task: fj.Task,
    learning_rate: fj.Rate = fj.DEFAULT_RATE,
    *,
    horizon: int | None = None,
    alpha: fj.Scalar | None = None,
    temperature: fj.Scalar = 1.0,
    prototype_weighting: PrototypeWeighting = "uniform",
    weighting: fj.Weighting = "examples",
    **options: Unpack[fj.Options],
) -> fj.Algorithm:
    """FedAvg that first learns features, by contrast with class prototypes, and gradually turns to the classifier.

        local loss:  a_t L + (1 - a_t) CE,   a_t = 1 - t / horizon
                     L = -s_y + log sum_c exp(s_c),   s_c = cos(z, P_c) / temperature
        server:      P_c <- the mean, over clients that hold class c, of their mean z under the returned model

    `z` is the input of the model's head. The head does not train in round 0, so expect chance accuracy there. For the
    term alone, see `terms.prototype_contrastive`.

    Travels: the model and a prototype for each class down; its change and the client's class means up.
    Clients keep: nothing.
    Server holds: the model and the prototypes.
    Departures: there is no official code, and these are our reading: clients use the server's prototypes of the round
        before, an extra exchange makes the first ones, and a class without a prototype is left out of `L`.

    Args:
        horizon: The rounds over which `a_t` falls to 0. By default the command line's `rounds`, or else 100.
        alpha: A constant in place of `a_t`.
        temperature: Divides the similarities. The paper has none.
        prototype_weighting: Whether clients count equally in a prototype, or by their "examples" of its class.
    """
    term = prototype_contrastive(alpha, temperature, horizon=horizon, prototype_weighting=prototype_weighting)
    return fj.averaging(task, learning_rate, term, weighting=weighting, **options).build("fedproc")
