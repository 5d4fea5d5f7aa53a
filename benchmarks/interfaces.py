"""Each feature through each way in."""

import functools
import statistics

import jax
import jax.numpy as jnp

import ucljax
from benchmarks.common import CORES, command, ratios, timed
from ucljax.sweeps.describing.cells import cells_of
from ucljax.sweeps.describing.sources import AGENTS
from ucljax.sweeps.describing.study import Study

# family, options, seeds, rounds
CASES = [
    ("mixture", {"states": 2, "actions": 2, "d": 2}, 1024, 10_000),
    ("mixture", {}, 256, 10_000),
    ("mixture", {"states": 11, "actions": 3, "d": 21, "gamma": 0.999}, 64, 10_000),
    ("mixture", {"states": 32, "actions": 8, "d": 32}, 16, 4_000),
    ("gridworld", {"states": 10_000, "d": 4}, 2, 20),
    ("riverswim", {}, 32, 10_000),
    ("hard", {"d": 3, "leap": 0.05}, 512, 10**12),
    *(("mixture", {"agent": agent}, 128, 10_000) for agent in list(AGENTS)[1:]),
    ("mixture", {"planner": "row"}, 8, 3000),
    ("mixture", {"planner": "exact"}, 8, 1000),
    ("mixture", {"misspecification": 0.1}, 128, 10_000),
    ("gym:FrozenLake-v1", {"support": "known"}, 16, 3000),
    ("bitstrings", {"leap": 0.1, "particles": 128}, 8, 10**5),
    ("mixture", {"gap": "theorem"}, 128, 10_000),
    ("mixture", {"gap": "rollout"}, 8, 10_000),
]


def own_scan(agent, rounds, key, mdp):
    """A caller's own loop around `act` and `update`."""
    task, sums = mdp.task, jnp.cumsum(mdp.kernel, axis=0).T

    def step(carry, draw):
        state, s = carry
        action = agent.act(state, task, s)
        pair = task.pair(s, action)
        reached = task.successors_of(pair)[jnp.sum(sums[pair, :-1] <= draw)]
        return (agent.update(state, task, s, action, reached)[0], reached), None

    first = (agent.init(key, task), jnp.int32(0))
    return jax.lax.scan(step, first, jax.random.uniform(key, (rounds,)))[0][1]


def compare(repeats, family, options, seeds, rounds):
    given = {"radius_scale": 0.1, "gap": "policy", **options, "seeds": seeds, "rounds": rounds}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in given.items()]
    lines = [command(family, *flags)[2][0] for _ in range(repeats)]
    rate = statistics.median(line["rounds_per_second"] for line in lines)
    _, swept = timed(repeats, lambda: ucljax.sweep(family, progress=False, **given))

    # A caller's own program uses one core of a CPU, so it gets that core's share of the seeds.
    (cell,) = cells_of(Study.parse({"family": family, **given}))
    cores = CORES if jax.default_backend() == "cpu" else 1
    keys = jax.random.split(jax.random.key(0), max(seeds // cores, 1))
    agent, models = cell.agent(), cell.models(jnp.arange(len(keys)))

    def seconds(one_seed):
        return timed(repeats, jax.jit(jax.vmap(one_seed)), keys, models)[1]

    def simulate(key, mdp):
        return ucljax.simulate(key, mdp, agent, rounds, None, cell.leap, cell.rollout or "policy")

    scan, playable = functools.partial(own_scan, agent, rounds), not (cell.leap or cell.rollout)
    simulated = seconds(simulate)
    return {
        "case": " ".join([family, *(f for f in flags[1:] if f != "--gap=policy")]),
        "command line, rounds/s": [line["rounds_per_second"] for line in lines],
        "sweep": ratios(seeds * rounds / rate, swept),
        "vmap(simulate)": ratios(len(keys) * rounds * cores / rate, simulated),
        "own scan, over that": ratios(simulated, seconds(scan)) if playable else "n/a",
    }


def ways_in(repeats):
    """The rate per core of each way in, over the command line's. `sweep` includes its dataset."""
    for case in CASES:
        yield compare(repeats, *case)


def tools(repeats):
    """The time of `trace` over that of `simulate`, and of a gradient over that of its function."""
    key, agent = jax.random.key(0), ucljax.upac_uclk(0.1)
    for states, actions, d, rounds in [(5, 3, 6, 10**5), (50, 6, 20, 3000)]:
        mdp = ucljax.envs.mixture(key, states, actions, d)
        trace = ucljax.trace(key, mdp, agent, rounds)
        levels, first = trace.agent_state.levels, ucljax.first_plan(mdp.task, tol=1e-6)

        def optimal(theta, task=mdp.task):
            return ucljax.optimal_value(ucljax.model(task, theta))[0]

        def optimistic(gamma, task=mdp.task, levels=levels, first=first):
            moved = task._replace(gamma=gamma)
            return ucljax.optimistic_value(moved, ucljax.ml_evi(moved, levels, first)[0])[0]

        def over(ours, plain, *arguments):
            return ratios(*(timed(repeats, jax.jit(f), *arguments)[1] for f in (ours, plain)))

        runs = (functools.partial(f, rounds=rounds) for f in (ucljax.trace, ucljax.simulate))
        yield {
            "model": f"S = {states}, A = {actions}, d = {d}",
            "trace": over(*runs, key, mdp, agent),
            "grad(optimal_value)": over(jax.grad(optimal), optimal, mdp.theta[:, 0]),
            "grad(ml_evi)": over(jax.grad(optimistic), optimistic, 0.9),
        }
