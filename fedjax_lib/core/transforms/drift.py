"""How far local training moves a client."""

from fedjax_lib.core.base import trees
from fedjax_lib.core.exchange.messages import Reply
from fedjax_lib.core.round.algorithm import Algorithm, Method
from fedjax_lib.core.round.hooks import Message
from fedjax_lib.core.step.client import Client, Memory
from fedjax_lib.core.step.solver import Local


def measuring_drift(algorithm: Algorithm) -> Algorithm:
    """The same algorithm with the metric "client_drift": how far local training moves the parameters.

    It is the Euclidean distance from where a client started, averaged over the replies by their examples.
    """
    return algorithm.varied(_measuring_drift)


def _measuring_drift(method: Method) -> Method:
    def local_init(message: Message, client: Client) -> Local:
        local = method.local_init(message, client)
        return local.with_scratch(origin=local.params)

    def reply(local: Local, client: Client) -> tuple[Reply, Memory]:
        reply, memory = method.reply(local, client)
        moved = trees.subtract(local.params, local.scratch["origin"])
        return reply.with_metrics(client_drift=trees.safe_sqrt(trees.dot(moved, moved))), memory

    return method.extend(metrics=("client_drift",), local_init=local_init, reply=reply)
