import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np

import ucljax
from tests.reference import Reference
from ucljax.cli.main import main

KEY = jax.random.key(0)


def keys(count, seed=0):
    return jax.random.split(jax.random.key(seed), count)


def features_of(mdp):
    """φ as a dense [S, A, S, d] array, whatever the storage."""
    task = mdp.task
    stored = np.asarray(task.raw.features)
    width, size, pairs = *stored.shape[:2], task.rewards.size
    stored = np.broadcast_to(stored, (width, size, pairs))
    blocks = len(task.blocks)
    dense = np.zeros((pairs, task.states, blocks, size))
    for pair in range(pairs):
        reached = range(width) if task.successors is None else np.asarray(task.successors)[:, pair]
        np.add.at(dense[pair, :, pair % blocks], reached, stored[:, :, pair])
    return dense.reshape(-1, task.states, task.states, blocks * size).swapaxes(0, 1)


def transitions_of(mdp):
    return features_of(mdp) @ np.asarray(mdp.theta).T.ravel()


def reference_for(mdp, state, **options):
    task = mdp.task
    return Reference(
        features_of(mdp),
        np.asarray(task.rewards),
        float(task.gamma),
        float(task.raw.norm_bound),
        np.argsort(state.priority),
        **options,
    )


def batch(family, agent, seeds, **options):
    """`simulate` over seeds, each with its own model, as NumPy arrays."""
    models = jax.vmap(family)(keys(seeds, 1))
    run = jax.vmap(lambda key, mdp: ucljax.simulate(key, mdp, agent, **options))(
        keys(seeds), models
    )
    return jax.tree.map(np.asarray, run)


@jax.jit
def drive(mdp, agent, state, draws):
    """A caller's own loop, one round per uniform draw."""
    sums = jnp.cumsum(mdp.transitions, axis=2)

    def step(carry, draw):
        state, s = carry
        action = agent.act(state, mdp.task, s)
        reached = jnp.minimum(jnp.sum(sums[s, action] <= draw), len(sums) - 1)
        state, info = agent.update(state, mdp.task, s, action, reached)
        return (state, reached), info

    (state, _), info = jax.lax.scan(step, (state, jnp.zeros((), int)), draws)
    return state, info


def run_json(capsys, *arguments):
    capsys.readouterr()
    assert main(["run", *map(str, arguments), "--json"]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def refusal(capsys, *arguments):
    """The message of a command that must end with status 2 and print no result."""
    capsys.readouterr()
    assert main(list(map(str, arguments))) == 2
    printed = capsys.readouterr()
    assert printed.out == ""
    return printed.err


def python(*arguments, **options):
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def output_of(process):
    out, err = process.communicate(timeout=300)
    assert process.returncode == 0, err
    return out
