"""Large models: reading them, their memory, the cost of a sweep, and learning curves."""

import itertools
import tempfile
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import scipy.io
from scipy import sparse, stats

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


def _random_rows(states, reach, actions=2, successors=5):
    """Each pair leads to a few states within `reach` of its own."""
    rng, pairs = np.random.default_rng(0), states * actions
    action, state = np.divmod(np.repeat(np.arange(pairs), successors), states)
    return pd.DataFrame(
        {
            "state": state,
            "action": action,
            "next_state": (state + rng.integers(-reach, reach + 1, len(state))) % states,
            "probability": rng.dirichlet(np.ones(successors), pairs).ravel(),
            "reward": np.repeat(rng.random(pairs), successors),
        }
    )


def _save(rows, path):
    if path.suffix == ".csv":
        return rows.to_csv(path, index=False)
    rewards = rows.groupby(["state", "action"])["reward"].first().unstack().to_numpy()
    matrices = np.empty(rewards.shape[1], object)
    for action, own in rows.groupby("action"):
        entries = own["probability"], (own["state"], own["next_state"])
        matrices[action] = sparse.csc_array(entries, (len(rewards),) * 2)
    return scipy.io.savemat(path, {"P": matrices, "R": rewards})


def checking(repeats):
    """`ucljax check` on files with 10 entries a state, start-up included."""
    for suffix, states, reach, gamma in [
        (".mat", 10**4, 10**4, 0.9),
        (".mat", 10**5, 10**5, 0.9),
        (".mat", 10**5, 3, 0.9),
        (".mat", 10**5, 3, 0.99),
        (".csv", 10**4, 10**4, 0.9),
        (".csv", 10**5, 10**5, 0.9),
        (".csv", 3 * 10**5, 3 * 10**5, 0.9),
    ]:
        with tempfile.TemporaryDirectory() as folder:
            _save(_random_rows(states, reach), path := Path(folder, "model" + suffix))
            calls = [command(path, "--gamma", gamma, verb="check") for _ in range(repeats)]
        yield {
            "format": suffix,
            "states": states,
            "moves": "anywhere" if reach == states else f"within {reach}",
            "gamma": gamma,
            "seconds": [seconds for seconds, _, _ in calls],
            "peak MB": [peak / 1e6 for _, peak, _ in calls],
            "smallest gap": calls[0][2][0]["smallest_gap"],
        }


def _inventory(most=20, states=121, actions=11):
    """Order what the shelf can take, then meet a Poisson demand of at most `most`."""
    demand = stats.poisson.pmf(np.arange(most + 1), 5)
    kernel, rewards = np.zeros((2, states, actions, states))
    for stock, order, sold in np.ndindex(states, actions, len(demand)):
        if stock + order < states:
            left = max(stock + order - sold, 0)
            kernel[stock, order, left] += demand[sold] / demand.sum()
            rewards[stock, order, left] = 4 * (stock + order - left) - order - 0.1 * left
    return {"transitions": kernel, "rewards": rewards}


def known_support(repeats):
    """The memory of 64 seeds and 10 rounds under `--support known`, once each."""
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := Path(folder, "inventory.npz"), **_inventory())
        sources = {"rainy Taxi": ["gym:Taxi-v4", "--set", "is_rainy=true"], "inventory": [path]}
        for (name, source), gap in itertools.product(sources.items(), ["theorem", "policy"]):
            options = f"--support known --seeds 64 --rounds 10 --gap {gap}"
            seconds, peak, _ = command(*source, *options.split())
            yield {"model": name, "gap": gap, "seconds": seconds, "peak MB": peak / 1e6}
