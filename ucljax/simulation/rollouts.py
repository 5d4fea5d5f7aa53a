"""The theorem's gap of one round: what forks of the run lose from there, as they go on learning."""

import dataclasses
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ucljax.core.arrays import Count, Scalar
from ucljax.core.precision import checked, positive
from ucljax.core.streams import Stream, substream
from ucljax.simulation.loop import play_until
from ucljax.simulation.steering import unsteered
from ucljax.simulation.ticks import Progress, Setup

MAX_PROBES = 1000


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rollout:
    """How the theorem's gap is estimated.

    Attributes:
        forks: copies of the run whose losses are averaged at a probe.
        probes: probed rounds between one checkpoint and the next. None: as many as take less
            time than the run itself, and `mistakes` stays the policy count.
        bias: the most that ending the forks may change a gap, as a share of the smallest ε.
    """

    forks: int = dataclasses.field(default=32, metadata={"static": True})
    probes: int | None = dataclasses.field(default=4, metadata={"static": True})
    bias: float = dataclasses.field(default=0.1, metadata={"static": True})

    def __post_init__(self) -> None:
        checked("forks", operator.index(self.forks), lambda n: n >= 2, "at least 2")
        if self.probes is not None:
            rule = f"from 1 to {MAX_PROBES}"
            checked("probes", operator.index(self.probes), lambda n: 1 <= n <= MAX_PROBES, rule)
        positive("bias", self.bias)

    def length(self, setup: Setup) -> Count:
        """The rounds of a fork."""
        horizon, bias = setup.mdp.task.horizon, self.bias * setup.thresholds[:-1].min()
        return jnp.ceil(horizon * jnp.log(jnp.maximum(horizon / bias, 2))).astype(int)


THEOREM = Rollout(forks=16, probes=None)
GAPS = {"policy": None, "theorem": THEOREM, "rollout": Rollout()}


class GapEstimate(NamedTuple):
    """The mean loss of the forks, and its standard error."""

    gap: Float[Array, ""]
    standard_error: Float[Array, ""]


def estimate_of(first: Scalar, sums: Float[Array, " 2"], forks: Any) -> GapEstimate:
    """From the sums of each loss less the `first`, and of the squares: equal forks stay exact."""
    mean = sums[0] / forks
    variance = jnp.maximum(sums[1] / forks - mean**2, 0) / jnp.maximum(forks - 1, 1)
    return GapEstimate(first + mean, jnp.sqrt(variance))


def forked(setup: Setup, origin: Progress, stream: Stream) -> Progress:
    """`origin`, with the agent's own random numbers taken from `stream`."""
    return origin._replace(agent_state=setup.agent.fork(origin.agent_state, substream(stream, -1)))


def gap_ahead(setup: Setup, progress: Progress, rollout: Rollout, stream: Stream) -> GapEstimate:
    """V* minus the agent's own value in the coming round."""
    origin, zero = progress._replace(probes=None), jnp.zeros_like(setup.thresholds[0])

    def loss(index: Array) -> Scalar:
        own, until = substream(stream, index), origin.round + rollout.length(setup)
        first, steering = forked(setup, origin, own), unsteered(origin.round, zero)
        return play_until(setup.drawing_from(own), first, until, None, steering).steering.loss.total

    losses = lax.map(loss, jnp.arange(rollout.forks))
    spread = losses - losses[0]
    return estimate_of(losses[0], jnp.stack([spread.sum(), jnp.sum(spread**2)]), rollout.forks)
