"""The rollout gap: what the agent loses from a round on, given that it goes on learning."""

import dataclasses
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Integer

from ucljax.core.arrays import count_up
from ucljax.core.loops import seldom
from ucljax.core.precision import checked, counter, positive, precision_of
from ucljax.core.streams import Stream, substream, uniform
from ucljax.simulation.ladder import rungs
from ucljax.simulation.loop import play_until
from ucljax.simulation.tally import Loss, Probes, empty_tally, record
from ucljax.simulation.ticks import Progress, Setup

MAX_PROBES = 1000
_STANDARD_ERRORS = 2  # a gap this close to ε is undecided
_OWN_STREAM = -(2**30)  # taken twice over, this substream is no round's or epoch's


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rollout:
    """How the rollout gap is estimated.

    Attributes:
        forks: copies of the run whose losses are averaged at a probe.
        probes: sampled rounds between one checkpoint and the next.
        bias: the most that ending the forks may change a gap, as a share of the smallest ε.
    """

    forks: int = dataclasses.field(default=32, metadata={"static": True})
    probes: int = dataclasses.field(default=4, metadata={"static": True})
    bias: float = dataclasses.field(default=0.1, metadata={"static": True})

    def __post_init__(self) -> None:
        checked("forks", operator.index(self.forks), lambda n: n >= 2, "at least 2")
        rule = f"from 1 to {MAX_PROBES}"
        checked("probes", operator.index(self.probes), lambda n: 1 <= n <= MAX_PROBES, rule)
        positive("bias", self.bias)


class GapEstimate(NamedTuple):
    """The mean loss of the forks, and its standard error."""

    gap: Float[Array, ""]
    standard_error: Float[Array, ""]


def no_probes(thresholds: Float[Array, " E+1"]) -> Probes:
    """The rollout totals before round one."""
    counts, zeros = counter(len(thresholds)), jnp.zeros_like(thresholds)
    return Probes(counter(), empty_tally(thresholds), counts, counts, zeros, zeros)


def _with_probe(probes: Probes, thresholds: Array, estimate: GapEstimate, size: Array) -> Probes:
    """The totals after a probe that stands for `size` rounds."""
    gap, error = estimate
    low, high = (
        jnp.where(gap + sign * _STANDARD_ERRORS * error > thresholds, size, 0) for sign in (-1, 1)
    )
    # With one probe to a stratum, its variance is judged from the step between neighbours.
    outcome = jnp.append((gap > thresholds[:-1]).astype(gap.dtype), gap)
    rounds = size.astype(gap.dtype)
    variance = rounds * (rounds - 1) * (outcome - probes.last) ** 2 / 2
    tally = record(probes.tally, thresholds, gap[None], size[None])
    bounds = probes.low + low, probes.high + high
    return Probes(probes.rounds + size, tally, *bounds, outcome, probes.variance + variance)


def _fork_length(setup: Setup, rollout: Rollout) -> Integer[Array, ""]:
    horizon, bias = setup.mdp.task.horizon, rollout.bias * setup.thresholds[:-1].min()
    return jnp.ceil(horizon * jnp.log(jnp.maximum(horizon / bias, 2))).astype(int)


def fork(
    setup: Setup, progress: Progress, rollout: Rollout, stream: Stream
) -> tuple[GapEstimate, Integer[Array, ""]]:
    """V* minus the agent's own value in the coming round, and the forks' unconverged plans.

    With G_k the policy gap of round k, the loss is G_0(s_0) + Σ γ^k·(G_k − G_(k−1))(s_k) on
    average. That is the discounted sum of action gaps without the noise of an unchanged policy.
    """
    nothing = Loss(*jnp.array([0, 1], setup.mdp.task.dtype))
    # No policy has been played yet, as far as the loss is concerned.
    blank: Any = {
        "policy": jnp.full_like(progress.policy, -1),
        "gaps": jnp.zeros_like(progress.gaps),
    }
    origin = progress._replace(**blank, unconverged=counter(), probes=None, loss=nothing)

    def loss(index: Array) -> tuple[Array, Array]:
        world = setup.world._replace(stream=substream(stream, index))
        own = setup.agent.fork(origin.agent_state, substream(stream, -1 - index))
        alone, first = setup._replace(leap=None, world=world), origin._replace(agent_state=own)
        end = play_until(alone, first, origin.round + _fork_length(setup, rollout)).progress
        assert end.loss is not None
        return end.loss.total, end.unconverged

    losses, unconverged = lax.map(loss, jnp.arange(rollout.forks))
    # Measured from the first, forks that agree give their value back without rounding.
    spread = losses - losses[0]
    mean = spread.mean()
    error = jnp.sqrt(jnp.sum((spread - mean) ** 2) / (rollout.forks * (rollout.forks - 1)))
    return GapEstimate(losses[0] + mean, error), unconverged.sum()


def probe_until(setup: Setup, progress: Progress, until: Array, max_sweeps: Any) -> Progress:
    """`play_until`, with a probe at one random round of each stratum, which it stands for."""
    rollout, dtype = setup.rollout, setup.thresholds.dtype
    ends = jnp.asarray(np.array(rungs(precision_of(dtype).max_rounds, rollout.probes)), until.dtype)
    streams = substream(substream(setup.world.stream, _OWN_STREAM), _OWN_STREAM)

    def going(state: tuple[Progress, Array]) -> Array:
        progress, ticks = state
        return (progress.round < until) & (max_sweeps is None or ticks < max_sweeps)

    def stratum(state: tuple[Progress, Array]) -> tuple[Progress, Array]:
        progress, ticks = state
        probes = progress.probes
        assert probes is not None
        end = jnp.minimum(jnp.where(ends > probes.rounds, ends, until).min(), until)
        size, own = end - probes.rounds, substream(streams, probes.rounds)
        offset = (uniform(own, 0, dtype) * size.astype(dtype)).astype(size.dtype)
        at = jnp.where(size > 0, probes.rounds + jnp.minimum(offset, size - 1), until)
        left = None if max_sweeps is None else max_sweeps - ticks
        progress, _, spent, *_ = play_until(setup, progress, at, left)

        def probe(state: tuple[Progress, Array]) -> tuple[Progress, Array]:
            progress, ticks = state
            estimate, unconverged = fork(setup, progress, rollout, substream(own, 1))
            return progress._replace(
                probes=_with_probe(probes, setup.thresholds, estimate, size),
                unconverged=count_up(progress.unconverged, unconverged),
            ), ticks + rollout.forks * _fork_length(setup, rollout)

        return seldom((size > 0) & (progress.round >= at), probe, (progress, ticks + spent))

    return lax.while_loop(going, stratum, (progress, counter()))[0]
