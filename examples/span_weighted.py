"""UPAC-UCLK with each sample divided by half the span of V. From the project's folder:

ucljax run hard --d 3 --agent upac-uclk,examples.span_weighted:agent \
    --seeds 64 --rounds 1e9 --leap 0.05 --epsilon 0.1 --gap policy

V(s') lies in an interval of known length, so by Hoeffding's lemma the divided noise is
1-sub-Gaussian. The self-normalised bound then holds with 1 in place of H/2.
"""

import dataclasses

import jax
import jax.numpy as jnp

import ucljax


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SpanWeighted(ucljax.Ridge):
    def sample(self, agent, state, task, row):
        sample = super().sample(agent, state, task, row)
        span = agent.features.span(task, state.plan.value, task.pair(row.states, row.actions))
        half = jnp.maximum(span / 2, 1e-6)  # any upper bound will do
        return sample._replace(regressor=sample.regressor / half, target=sample.target / half)


def radius(agent, task, level, log_det):
    union = 2 * jnp.log(level * (level + 1) / agent.delta)
    return jnp.sqrt(log_det + union) + jnp.sqrt(agent.ridge) * agent.coordinates(task).norm_bound


def agent(radius_scale=1.0, delta=0.05):
    estimator = SpanWeighted(inheritance=0.5, levels=40, radius=radius)
    return ucljax.optimist(estimator, radius_scale, delta=delta)
