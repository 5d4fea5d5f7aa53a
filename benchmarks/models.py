"""Large models: the cost of a sweep against the number of states, and learning curves."""

import argparse
import tempfile
import time

import jax

import ucljax
from benchmarks.common import header, row
from benchmarks.sweeps import command


def sweep_cost():
    header("gridworld states (d = 4)", "ms per sweep", "ns per entry of S·A·K", "MB per seed")
    plan, key, agent = jax.jit(ucljax.ml_evi), jax.random.key(0), ucljax.upac_uclk(0.1)
    for states in (10**3, 10**4, 10**5):
        mdp = ucljax.envs.gridworld(key, states, d=4)
        state = agent.init(key, mdp.task)
        for s in range(8):
            state, _ = agent.update(state, mdp.task, s, 1, s + 1)
        arguments = (mdp.task, state.levels, ucljax.first_plan(mdp.task, tol=1e-4))
        jax.block_until_ready(plan(*arguments))
        began = time.perf_counter()
        sweeps = int(plan(*arguments)[0].sweeps)
        seconds = (time.perf_counter() - began) / sweeps
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(ucljax.start(key, mdp, agent)))
        row(
            f"{states:,}",
            f"{1e3 * seconds:.2f}",
            f"{1e9 * seconds / (20 * states):.1f}",
            f"{size / 1e6:.1f}",
        )


def curves():
    header("`ucljax run`", "seconds", "peak MB", "regret per round, in each decade of rounds")
    for arguments in [
        "gym:FrozenLake-v1 --seeds 64 --rounds 1e6 --radius-scale 0.003 --leap 0.5",
        "gridworld --states 1e4 --d 4 --seeds 2 --rounds 1e3 --radius-scale 0.03",
    ]:
        with tempfile.TemporaryDirectory() as out:
            seconds, peak, _ = command(*arguments.split(), "--out", out)
            regret = ucljax.load(out)["regret"].mean("seed")
        decades = regret.sel(round=[10**k for k in range(7) if 10**k in regret["round"]])
        rates = (decades.diff("round") / decades["round"].diff("round")).values
        row(
            f"`{arguments}`",
            f"{seconds:.0f}",
            f"{peak / 1e6:.0f}",
            ", ".join(f"{r:.2g}" for r in rates),
        )


if __name__ == "__main__":
    parts = {"sweep-cost": sweep_cost, "curves": curves}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    with jax.enable_x64(True):
        parts[parser.parse_args().part]()
