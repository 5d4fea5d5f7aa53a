"""A run and its probes, as one loop of *legs*, so that the algorithm is compiled only once.

A leg plays the run itself, or a side branch that starts again where the run's stratum began:

1. SEEK the drawn round or mistake. Without epochs that is a replay. With them, epochs shrink as
   it nears. If the probe would lie inside an epoch, that epoch is drawn again in shorter ones,
   until the same number of rounds before a mistake are played singly.
2. RETURN from the mistake to the probed round, by replaying the last leg.
3. FORK from there. The first fork is the branch itself, so their mean has the law that it would
   have at a round chosen beforehand.
"""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ucljax.core.arrays import Count, Scalar, count_up
from ucljax.core.loops import either, when
from ucljax.core.precision import counter
from ucljax.core.streams import Stream, substream, uniform
from ucljax.simulation import rollouts, strata
from ucljax.simulation.loop import play_until
from ucljax.simulation.steering import Steering, unsteered
from ucljax.simulation.strata import Draw, Probes
from ucljax.simulation.ticks import Clock, Progress, Setup

RUN, SEEK, RETURN, FORK = range(4)

# An epoch lasts at most as long as this share of the mistakes that are left took the run, and
_ROUND_SHARE, _MISTAKE_SHARE = 0.04, 0.25  # it expects at most this share of them
_PATIENCE = 8  # or it lasts the wait since the last mistake over this, as they may be over
_SHORTEST = 8  # rounds in an epoch that pays for itself
_ZOOM = 4  # an epoch is drawn again in this many
_SEEK_WORK = 20_000  # ticks, beyond a few times the stratum's: then the mistake never comes
_TRIAL_FORKS, _GO_ON = 4, 0.25  # if so many agree, the others run only with this chance
_OWN_STREAM = -(2**30)  # taken twice over, this substream is no round's or epoch's


class Search(NamedTuple):
    """A probe under way."""

    phase: Count
    drawn: Draw
    lots: Stream  # the probe's own random numbers
    stream: Stream  # the branch's
    end: Count  # of the stratum
    deadline: Count  # for the mistake
    longest: Scalar  # the rounds in an epoch once one is drawn again; 0 before
    erred: Count  # the round by which the branch had made its last mistake
    work: Count
    forks: Count
    first: Scalar  # the first fork's loss
    sums: Float[Array, " 3"]  # over forks, of the loss less that, its square, and the mistakes


class Moves(NamedTuple):
    """Which copies of the run replace which, after a leg."""

    anchor_to_saved: Any = False
    now_to_saved: Any = False
    saved_to_anchor: Any = False
    saved_to_now: Any = False


class State(NamedTuple):
    """Copies of the run: as it waits for its probe, where this leg began, and being played."""

    waiting: Progress
    saved: Progress
    now: Progress
    probes: Probes
    search: Search
    ticks: Count


def _instead(new: Progress, old: Progress) -> Progress:
    return new


def _seeking(
    setup: Setup, search: Search, begin: Progress, free: Steering
) -> tuple[Count, Steering]:
    """The end and the steering of a leg towards the drawn round or mistake."""
    drawn, by_round = search.drawn, search.drawn.goal == free.goal
    left = drawn.goal - setup.mistakes(begin)
    mistakes, waited, ahead = (
        count.astype(search.first.dtype)
        for count in (jnp.maximum(left, 1), begin.round - search.erred, drawn.at - begin.round)
    )
    usual = _ROUND_SHARE * mistakes / jnp.maximum(drawn.rate, 1e-30)
    longest = jnp.where(by_round, _MISTAKE_SHARE * ahead, jnp.maximum(usual, waited / _PATIENCE))
    far = (left > drawn.back + 1) & ~by_round
    halo = jnp.maximum(jnp.ceil(4 * setup.mdp.task.horizon).astype(left.dtype), 6 * drawn.back)
    return jnp.where(by_round, drawn.at, search.deadline), free._replace(
        # A leg of its own for the last mistakes keeps the way back short.
        goal=jnp.where(far, drawn.goal - drawn.back - 1, drawn.goal),
        stop=jnp.where(search.phase == RETURN, drawn.at, free.stop),
        pause=begin.round,
        shortest=jnp.where(far, _SHORTEST, halo),
        per_round=1 / jnp.maximum(jnp.where(search.longest > 0, search.longest, longest), 1),
        per_mistake=1 / (_MISTAKE_SHARE * mistakes),
    )


def _after_seeking(setup: Setup, state: State, leg: Clock) -> tuple[Search, Moves, Array]:
    """The next step after a SEEK or RETURN leg, and whether the probe is given up."""
    search, saved, now, landed = state.search, state.saved, leg.progress, leg.steering.landed
    drawn, zooming, anchor = search.drawn, search.longest > 0, state.probes.anchor
    real = search.first.dtype
    arrived = (drawn.at >= 0) & (now.round >= drawn.at)
    found = (drawn.at < 0) & (setup.mistakes(now) >= drawn.goal)
    at, epoch = now.round - 1 - drawn.back, landed - saved.round
    zoom = found & (at < landed) & (epoch > 0)

    # If the branch has run out of mistakes, one of as many as it made is drawn instead.
    late = (drawn.at < 0) & ~found & (now.round >= search.deadline)
    made = setup.mistakes(now) - setup.mistakes(anchor)
    retry = late & (zooming | (made > 0))
    fewer = (uniform(search.stream, -1, real) * made.astype(real)).astype(made.dtype)
    goal = jnp.where(retry, setup.mistakes(anchor) + 1 + fewer, drawn.goal)

    before_stratum = found & ~zooming & ~zoom & (at < anchor.round)
    exhausted = search.work >= _SEEK_WORK + 4 * drawn.work
    given_up = before_stratum | (late & ~retry) | (exhausted & ~arrived)
    erred = ~found & (setup.mistakes(now) > setup.mistakes(saved))
    search = search._replace(
        phase=jnp.where(arrived, FORK, jnp.where(found & ~zoom, RETURN, search.phase)),
        drawn=drawn._replace(
            at=jnp.where(found & ~zoom, jnp.maximum(at, saved.round), drawn.at),
            goal=jnp.where(zoom, setup.mistakes(saved) + 1, goal),
            back=jnp.where(zoom, landed - at, drawn.back),
        ),
        stream=either(zoom | retry, substream(search.lots, -search.work), search.stream),
        deadline=jnp.where(zoom, landed + epoch, search.deadline),
        longest=jnp.where(zoom, epoch.astype(real) * 1.4 / _ZOOM, search.longest),
        erred=jnp.where(retry, anchor.round, jnp.where(erred, now.round, search.erred)),
    )
    return search, Moves(retry, ~found & ~retry, zoom, found | retry), given_up


def _after_fork(setup: Setup, search: Search, leg: Clock) -> tuple[Search, Array]:
    """The sums with one more fork, and whether it was the last."""
    loss, forks = leg.steering.loss, search.forks + 1
    first = jnp.where(forks == 1, loss.total, search.first)
    sums = search.sums + jnp.stack([loss.total - first, (loss.total - first) ** 2, loss.mistakes])
    agreed = (setup.rollout.probes is None) & (forks == _TRIAL_FORKS) & (sums[1] == 0)
    agreed &= first == loss.first
    goes_on = uniform(search.lots, 3, first.dtype) < _GO_ON
    weight = search.drawn.weight * jnp.where(agreed, jnp.where(goes_on, 1 / _GO_ON, 0), 1)
    search = search._replace(
        drawn=search.drawn._replace(weight=weight),
        stream=substream(search.lots, 3 + forks),
        forks=forks,
        first=first,
        sums=sums,
    )
    return search, (forks >= setup.rollout.forks) | (weight == 0)


def _opened(setup: Setup, probes: Probes, now: Progress) -> tuple[Probes, Search]:
    """Close the stratum that ends `now`, and begin the search for its probe, if it gets one."""
    own = substream(substream(setup.world.stream, _OWN_STREAM), _OWN_STREAM)
    lots, begin = substream(own, probes.anchor.round), probes.anchor.round
    probes, drawn = strata.draw(setup, probes, now, lots)
    never, zero = jnp.iinfo(begin.dtype).max, jnp.zeros_like(drawn.weight)
    # After epochs a branch has mistakes of its own, which can come later than the run's.
    deadline = jnp.where(drawn.leapt, 16 * now.round, now.round)
    return probes, Search(
        phase=jnp.where(drawn.made, SEEK, RUN).astype(jnp.int32),
        drawn=drawn._replace(goal=jnp.where(drawn.at < 0, drawn.goal, never)),
        lots=lots,
        stream=setup.world.stream,
        end=jnp.where(drawn.leapt & (drawn.at < 0), never, now.round),
        deadline=deadline,
        longest=zero,
        erred=begin,
        work=counter(),
        forks=counter(),
        first=zero,
        sums=jnp.zeros(3, zero.dtype),
    )


def _leg(setup: Setup, state: State, until: Count, ticks_left: Count) -> Clock:
    """Play the leg that the search is at."""
    search, now, probes = state.search, state.now, state.probes
    running, forking = search.phase == RUN, search.phase == FORK
    free = unsteered(now.round, jnp.zeros_like(search.first))
    end = strata.stratum_end(setup, probes.anchor.round, until)
    run = until, free._replace(stop=end), jnp.minimum(ticks_left, strata.MOST_WORK - probes.work)
    seek = *_seeking(setup, search, now, free), _SEEK_WORK + 4 * search.drawn.work
    loss = free.loss._replace(decay=strata.decay(setup)[0], end=search.end)
    fork = now.round + setup.rollout.length(setup), free._replace(loss=loss), free.stop
    limit, steering, ticks = either(running, run, either(forking, fork, seek))

    fresh = rollouts.forked(setup, now, search.stream)
    now = either(forking & (search.forks > 0), fresh, now)
    singly = forking | ~(running | search.drawn.leapt)
    now = now._replace(next_epoch=jnp.where(singly, free.stop, now.next_epoch))
    stream = either(running, setup.world.stream, search.stream)
    return play_until(setup.drawing_from(stream), now, limit, ticks, steering)


def _totals(setup: Setup, state: State, search: Search, leg: Clock, over: Array) -> strata.Totals:
    """The totals after a leg, with the stratum's probe if it is `over`."""
    forking, totals, drawn = state.search.phase == FORK, state.probes.totals, search.drawn
    failed = jnp.where(forking, leg.progress.unconverged - state.saved.unconverged, 0)
    totals = totals._replace(unconverged=count_up(totals.unconverged, failed))
    forks = jnp.maximum(search.forks, 1).astype(search.first.dtype)
    ahead = jnp.where(drawn.by_mistakes, strata.decay(setup)[1] * search.sums[2] / forks, 0)
    weight = jnp.where(forking, drawn.weight / (drawn.floor + ahead), 0)
    estimate = rollouts.estimate_of(search.first, search.sums[:2], forks)
    added = strata.with_probe(setup, totals, weight, leg.steering.loss.first, estimate)
    return either(over, added, totals)


def _after(setup: Setup, state: State, leg: Clock, until: Count) -> State:
    """The state for the next leg."""
    probes, now, phase = state.probes, leg.progress, state.search.phase
    running, forking = phase == RUN, phase == FORK
    work = leg.ticks + leg.steering.work
    state = state._replace(search=state.search._replace(work=state.search.work + work + 1))

    def by_phase(run: Any, fork: Any, seek: Any) -> Any:
        return either(running, run, either(forking, fork, seek))

    # A stratum's end must not depend on pauses, so only ticks count towards it.
    ran = probes._replace(
        work=probes.work + leg.ticks,
        epochs=probes.epochs + leg.steering.epochs,
        epoch_work=probes.epoch_work + leg.steering.work,
        leapt=probes.leapt | (leg.steering.landed > 0),
    )
    end = strata.stratum_end(setup, probes.anchor.round, until)
    closes = (now.round >= end) | (ran.work >= strata.MOST_WORK)
    closed, opened = _opened(setup, ran, now)
    sought, moves, given_up = _after_seeking(setup, state, leg)
    forked, complete = _after_fork(setup, state.search, leg)
    probes = either(running, either(closes, closed, ran), probes)
    search = by_phase(either(closes, opened, state.search), forked, sought)
    moves = by_phase(Moves(closes, saved_to_now=closes), Moves(saved_to_now=True), moves)
    over = by_phase(closes & ~opened.drawn.made, complete, given_up)
    totals = _totals(setup, state._replace(probes=probes), search, leg, over)

    copies = {"waiting": state.waiting, "saved": state.saved, "now": now, "anchor": probes.anchor}
    for wanted, source, target in [
        (running & closes & ~over, "now", "waiting"),
        (moves.now_to_saved, "now", "saved"),
        (moves.anchor_to_saved & ~over, "anchor", "saved"),
        (moves.saved_to_anchor, "saved", "anchor"),
        (moves.saved_to_now & ~over, "saved", "now"),
        (over & ~running, "waiting", "now"),
        (over, "now", "anchor"),
    ]:  # as branches, since a large model's run takes longer to copy than to play
        copies[target] = when(wanted, partial(_instead, copies[source]), copies[target])
    search = search._replace(phase=jnp.where(over, RUN, search.phase))
    probes = probes._replace(anchor=copies.pop("anchor"), totals=totals)
    return State(**copies, probes=probes, search=search, ticks=state.ticks + work)


def probe_until(setup: Setup, progress: Progress, until: Count, max_ticks: Any) -> Progress:
    """`play_until`, with probes. They leave the run as it is, and a pause waits for one to end."""
    now, probes = progress._replace(probes=None), progress.probes
    most = jnp.iinfo(until.dtype).max if max_ticks is None else max_ticks

    def going(state: State) -> Array:
        return (state.search.phase != RUN) | ((state.now.round < until) & (state.ticks < most))

    def step(state: State) -> State:
        return _after(setup, state, _leg(setup, state, until, most - state.ticks), until)

    idle = _opened(setup, probes, now)[1]._replace(phase=jnp.int32(RUN))
    state = lax.while_loop(going, step, State(now, now, now, probes, idle, counter()))
    return state.now._replace(probes=state.probes)
