import functools
import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import ucljax
from tests.reference import Reference
from ucljax.cli.main import main
from ucljax.envs import mixture
from ucljax.simulation.carry import DEFAULT_EPSILONS
from ucljax.simulation.ladder import checkpoints
from ucljax.simulation.run import climb

KEY = jax.random.key(0)
long = functools.partial(pytest.param, marks=pytest.mark.long)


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


def reference_for(mdp, state, kind=Reference, **options):
    task = mdp.task
    return kind(
        features_of(mdp),
        np.asarray(task.rewards),
        float(task.gamma),
        float(task.raw.norm_bound),
        np.argsort(state.priority),
        **options,
    )


@functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 1})
def _climbed(keys, models, agent, epsilons, leap, ladder, steps):
    def run(key, mdp):
        carry = ucljax.start(key, mdp, agent, epsilons, 0 if leap is None else leap)
        return climb(carry, ladder, steps, None)[1]

    return jax.vmap(run)(keys, models)


def batch(family, agent, seeds, rounds, epsilons=DEFAULT_EPSILONS, leap=0):
    """What `simulate` gives over seeds, each with its own model, as NumPy arrays.

    Its lists are padded and its seeds go eight at a time, so that tests share their programs.
    """
    ladder, runs = checkpoints(rounds), []
    given = np.resize(epsilons, len(DEFAULT_EPSILONS)), leap or None, np.resize(ladder, 120)
    for own in np.split(np.arange(seeds), range(8, seeds, 8)):
        models = jax.vmap(family)(keys(seeds, 1)[own])
        runs.append(_climbed(keys(seeds)[own], models, agent, *given, len(ladder)))
    run = jax.tree.map(lambda *rows: np.concatenate(rows)[:, : len(ladder)], *runs)
    return run._replace(mistakes=run.mistakes[..., : len(epsilons)])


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


def small(key=KEY, **options):
    return mixture(key, states=4, actions=3, d=4, **options)


def assert_same_state(agent, mdp, state, reference):
    """Compare in the space of θ, so that the basis does not matter."""
    ours, theirs = np.asarray(agent.coordinates(mdp.task).basis), reference.basis
    sigma = np.asarray(ucljax.covariances(state.levels))[:, 0]
    assert state.levels.active == reference.active
    for i in range(min(reference.active + 1, len(reference.sigma))):
        expected = theirs @ reference.sigma[i] @ theirs.T
        assert_allclose(ours @ sigma[i] @ ours.T, expected, atol=1e-9 * np.abs(expected).max())
        estimate = np.asarray(state.levels.estimate)[i, :, 0]
        assert_allclose(ours @ estimate, theirs @ reference.estimate(i), atol=1e-8)
        assert_allclose(state.levels.radius[i], reference.radius(i), rtol=1e-9)
    assert_allclose(state.plan.value, reference.value, atol=1e-8)


def follow_reference(mdp, rounds, off_policy=0.0, compare=assert_same_state, **options):
    agent, task, rng = ucljax.upac_uclk(**options), mdp.task, np.random.default_rng(0)
    state, kernel = agent.init(KEY, task), transitions_of(mdp).clip(0)
    reference, s, dormant = reference_for(mdp, state, **options), 0, 0
    for t in range(rounds):
        action = int(agent.act(state, task, s))
        assert action == reference.policy[s]
        if rng.random() < off_policy:
            action = rng.integers(kernel.shape[1])
        reached = rng.choice(len(kernel), p=kernel[s, action])
        state, info = agent.update(state, task, s, action, reached)
        assert [info.level] == reference.observe([(s, action, reached)])
        reference.plan()
        assert info.sweeps == reference.sweeps
        if t < 30 or t % 10 == 0:
            compare(agent, mdp, state, reference)
        s, dormant = reached, max(dormant, int(state.plan.bound.dormant))
    return dormant
