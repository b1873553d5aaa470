"""What a traced program would have an accelerator do."""

import dataclasses

import jax
from jax.extend import core
from problems import KEY

import fedjax_lib as fj


def equations(function, *arguments):
    """All that `function` traces to, also inside its loops and calls."""

    def within(jaxpr):
        for equation in jaxpr.eqns:
            yield equation
            for inner in core.jaxprs_in_params(equation.params):
                yield from within(inner)

    return list(within(jax.make_jaxpr(function)(*arguments).jaxpr))


def equations_of_a_round(factory, task, data, **settings):
    algorithm = factory(dataclasses.replace(task, convolution="native"), **settings)
    sampler, state = algorithm.sampler, jax.eval_shape(lambda key: algorithm.init(key, data), KEY)
    size = sampler.size(data.participants) if sampler and sampler.size else data.participants
    cohort = fj.make_cohort(data, range(size), key=KEY, batch_size=4, devices=1, chunk_width=2)
    return equations(algorithm.round, state, cohort.replace(drawn_by=sampler.name if sampler else "hand"))
