"""Clusters that differ only in their heads. The stack has None for the body's weights, and the body for the head's."""

import fedjax_lib as fj
from fedjax_lib import parts
from fedjax_lib.algorithms.clustering._common.stack import updated


def with_shared_body(stack: fj.Method, base: fj.Method) -> fj.Method:
    """`stack`, which holds heads, with one "body" that `base` trains on everyone's replies. It has the model state."""

    def first_body(setup: fj.Setup) -> fj.Model:
        return parts.without(setup.model, heads_of(base.task, setup, setup.model))

    def start_optimizer(setup: fj.Setup) -> fj.PyTree:
        return base.server_state["optimizer"](setup.replace(params=first_body(setup).params))

    def server_update(state: fj.State, inbox: fj.Inbox) -> fj.State:
        body = {**state.server["body"], "optimizer": state.server["body_optimizer"]}
        everyone = inbox.combined.replace(delta=parts.within(inbox.combined.delta, body["params"]))
        body = updated(base, body, state, inbox.replace(combined=everyone))
        heads = inbox.by_cluster.replace(delta=parts.within(inbox.by_cluster.delta, state.params), model_state=None)
        state = stack.server_update(state, inbox.replace(by_cluster=heads))
        return state.with_server(body=fj.Model.of(body), body_optimizer=body["optimizer"])

    return stack.extend(
        server_state={"body": first_body, "body_optimizer": start_optimizer}, server_update=server_update
    )


def heads_of(task: fj.Task, setup: fj.Setup, models: fj.Model) -> fj.Model:
    """The heads of a stack of models, or of one."""
    in_head = task.in_head(task.join(setup.model), setup.data.sample())
    return fj.Model(parts.only(models.params, in_head))


def completed(body: fj.Model | None, own: fj.Model) -> fj.Model:
    """A cluster's whole model, from its own part and the shared body, if there is one."""
    return own if body is None else parts.filled(own, body)
