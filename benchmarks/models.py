"""Large models: the cost of a sweep against the number of states, and learning curves."""

import tempfile

import jax

import ucljax
from benchmarks.common import command, timed


def sweep_cost(repeats):
    """One sweep of `gridworld` with d = 4."""
    plan, key, agent = jax.jit(ucljax.ml_evi), jax.random.key(0), ucljax.upac_uclk(0.1)
    for states in (10**3, 10**4, 10**5):
        mdp = ucljax.envs.gridworld(key, states, d=4)
        state = agent.init(key, mdp.task)
        for s in range(8):
            state, _ = agent.update(state, mdp.task, s, 1, s + 1)
        arguments = (mdp.task, state.levels, ucljax.first_plan(mdp.task, tol=1e-4))
        sweeps, (_, taken) = int(plan(*arguments)[0].sweeps), timed(repeats, plan, *arguments)
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(ucljax.start(key, mdp, agent)))
        yield {
            "states": states,
            "ms per sweep": [1e3 * t / sweeps for t in taken],
            "ns per entry of S·A·K": [1e9 * t / sweeps / (20 * states) for t in taken],
            "MB per seed": size / 1e6,
        }


def curves(repeats):
    """Whole commands on large models, once each, compilation included."""
    for arguments in [
        "gym:FrozenLake-v1 --seeds 64 --rounds 1e6 --radius-scale 0.003 --leap 0.5",
        "gym:FrozenLake8x8-v1 --seeds 2 --rounds 100 --radius-scale 0.01",
        "gridworld --states 1e4 --d 4 --seeds 2 --rounds 1e3 --radius-scale 0.03",
    ]:
        with tempfile.TemporaryDirectory() as out:
            seconds, peak, _ = command(*arguments.split(), "--out", out)
            regret = ucljax.load(out)["regret"].mean("seed")
        decades = regret.sel(round=[10**k for k in range(7) if 10**k in regret["round"]])
        slopes = (decades.diff("round") / decades["round"].diff("round")).values
        yield {
            "ucljax run": arguments,
            "seconds": seconds,
            "peak MB": peak / 1e6,
            "regret per round, in each decade": ", ".join(f"{slope:.2g}" for slope in slopes),
        }
