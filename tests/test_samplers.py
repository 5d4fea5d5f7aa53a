"""Samplers of counts against exact distributions."""

import collections
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal

from tests.helpers import KEY
from ucljax.core.forms import seed_kernel
from ucljax.core.streams import stream_of, substream
from ucljax.simulation import draws, excursions, leaps
from ucljax.simulation.bisection import bisect
from ucljax.simulation.chains import Path, cumulative, walk

pytestmark = pytest.mark.usefixtures("optimised")

CHAINS = {
    "mixing": [[0.2, 0.5, 0.3], [0.6, 0.1, 0.3], [0.3, 0.3, 0.4]],
    "periodic": [[0, 1, 0], [0.3, 0, 0.7], [0, 1, 0]],
    "reducible": [[1, 0, 0], [0, 0.4, 0.6], [0, 0.7, 0.3]],
    "absorbing": [[1, 0, 0], [0.1, 0.6, 0.3], [0, 0, 1]],
    "slow": [[1 - 1e-7, 1e-7, 0], [3e-7, 0.5, 0.5 - 3e-7], [0, 0.2, 0.8]],
    "rare": [[0.5, 0.5, 0], [0.5, 0.5 - 1e-11, 1e-11], [1, 0, 0]],
}
START = 1


def sample(kernel, count, *arguments):
    streams = substream(stream_of(KEY), jnp.arange(count))
    return jax.tree.map(np.asarray, jax.vmap(lambda s: kernel(s, *arguments))(streams))


def assert_fits(observed, probabilities):
    """Pearson's test, with the rare outcomes pooled."""
    observed = np.asarray(observed, float)
    expected = observed.sum() * np.asarray(probabilities)
    common = expected >= 10
    observed = np.append(observed[common], observed[~common].sum())
    expected = np.append(expected[common], max(expected[~common].sum(), 1e-3))
    assert (
        scipy.stats.chi2.sf(((observed - expected) ** 2 / expected).sum(), len(expected) - 1) > 1e-4
    )


def assert_follows(values, law):
    if law.std() > 1e3:  # SciPy's tails are slow there, and the skew is the only visible departure
        law = scipy.stats.pearson3(law.stats("s"), law.mean(), law.std())
    edges = np.unique(np.floor(law.ppf(scipy.stats.norm.cdf(np.linspace(-4, 4, 81)))))
    observed = np.bincount(np.searchsorted(edges, values), minlength=len(edges) + 1)
    assert_fits(observed, np.diff([0, *law.cdf(edges), 1]))


binomial, negative_binomial = seed_kernel(draws.binomial), seed_kernel(draws.negative_binomial)


@pytest.mark.parametrize(
    ("n", "p"),
    [(1, 0.3), (7, 0.9), (19, 0.5), (20, 0.5), (45, 0.3), (1000, 0.0101), (10**4, 0.7), (1e12, 0.3),
     (1e14, 0.5), (1e14, 3e-14), (1e14, 2e-13)],
)  # fmt: skip
def test_binomial(n, p):
    values = sample(binomial, 10**6, float(n), 3 * p, 3 * (1 - p))
    assert_follows(values, scipy.stats.poisson(n * p) if p < 1e-9 else scipy.stats.binom(n, p))
    assert_array_equal(values, np.floor(values))


def test_binomial_at_the_edges():
    cases = [(0.0, 1.0, 1.0, 0), (5.0, 0.0, 1.0, 0), (1e14, 1.0, 0.0, 1e14), (0.0, 0.0, 0.0, 0)]
    for *arguments, expected in cases:
        assert (sample(binomial, 10**6, *arguments) == expected).all()


def test_the_acceptance_ratio_keeps_its_digits_at_ten_to_the_14():
    n, mode, shift = 1e14, 3e13, 9_000_000
    steps = np.arange(shift)
    exact = np.log1p(
        (3 * (n - mode - steps) - 7 * (mode + steps + 1)) / (7 * (mode + steps + 1))
    ).sum()
    assert_allclose(
        draws.log_mass_ratio(*jnp.array([mode + shift, mode, n, 3 / 7])), exact, atol=1e-7
    )


@pytest.mark.parametrize(
    ("exits", "leave"), [(1, 0.5), (3, 0.01), (200, 0.9), (1e13, 0.3), (1e13, 1 - 1e-12)]
)
def test_negative_binomial(exits, leave):
    values = sample(negative_binomial, 10**6, float(exits), 1 - leave, leave)
    rare = leave > 0.999
    assert_follows(
        values,
        scipy.stats.poisson(exits * (1 - leave)) if rare else scipy.stats.nbinom(exits, leave),
    )


NOWHERE = np.zeros(3, bool)


@seed_kernel
def by_walking(stream, chain, sums, steps):
    path = Path(jnp.zeros((3, 3)), jnp.int32(START))
    return walk(stream, 0 * steps, sums, path, steps, steps, jnp.asarray(NOWHERE))


@seed_kernel
def by_bisection(stream, chain, sums, steps):
    doublings = jnp.round(jnp.log2(steps.astype(float))).astype(jnp.int32)
    return bisect(stream, chain, jnp.int32(START), doublings)


@seed_kernel
def by_round_trips(stream, chain, sums, trips):
    reduction = excursions.reduce_chain(chain, jnp.int32(START))
    return excursions.round_trips(stream, reduction, trips.astype(float))


@seed_kernel
def by_epochs(stream, chain, sums, steps):
    """Epochs laid end to end, with whichever samplers they choose, to exactly `steps`."""

    def extend(path):
        done = path.counts.sum().astype(int)
        left = steps - done
        epoch = leaps.draw_epoch(
            stream, done, chain, sums, path.end, left, left, jnp.asarray(NOWHERE), 0
        )
        return Path(path.counts + epoch.counts, epoch.end)

    path = Path(jnp.zeros((3, 3)), jnp.int32(START))
    return jax.lax.while_loop(lambda path: path.counts.sum() < steps, extend, path)


def paths(sampler, name, count, size):
    chain = jnp.array(CHAINS[name], float)
    counts, ends = sample(sampler, count, chain, cumulative(chain), jnp.asarray(size, int))
    assert_array_equal(counts, np.floor(counts))
    assert counts.min() >= 0
    assert not counts[:, np.asarray(chain) == 0].any()
    # Balanced flows that all connect to the start are a path.
    assert_array_equal(counts.sum(1) - counts.sum(2), np.eye(3)[ends] - np.eye(3)[START])
    reachable = np.linalg.matrix_power((counts > 0) + np.eye(3), 2)[:, START] > 0
    assert not counts[~reachable].any()
    return counts, ends


def enumerate_paths(name, lengths, accept=lambda states: True):
    chain, law = np.array(CHAINS[name]), collections.Counter()
    for length in lengths:
        for states in filter(accept, itertools.product(range(3), repeat=length)):
            moves = ((START, *states[:-1]), states)
            counts = np.zeros((3, 3))
            np.add.at(counts, moves, 1)
            law[counts.tobytes()] += chain[moves].prod()
    return law


def assert_matches(counts, law):
    seen = collections.Counter((table + 0.0).tobytes() for table in counts)
    observed = [seen[outcome] for outcome in law]
    assert_fits([*observed, len(counts) - sum(observed)], [*law.values(), 1 - law.total()])


@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.parametrize("sampler", [by_walking, by_bisection])
def test_eight_steps_by_enumeration(sampler, name):
    counts, _ = paths(sampler, name, 20_000, 8)
    assert (counts.sum(axis=(1, 2)) == 8).all()
    assert_matches(counts, enumerate_paths(name, [8]))


@pytest.mark.parametrize("name", ["mixing", "periodic", "reducible", "slow", "rare"])
def test_two_round_trips_by_enumeration(name):
    counts, ends = paths(by_round_trips, name, 20_000, 2)
    assert (ends == START).all()
    law = enumerate_paths(name, range(2, 10), lambda s: s[-1] == START and s.count(START) == 2)
    assert_matches(counts, law)


@functools.cache
def exact_moments(name, steps):
    """The mean and variance of each count, from powers of the tilted chain in exact integers."""
    unit = 2**256
    chain = np.array([[int(p * 2**100) for p in row] for row in CHAINS[name]], object)
    chain = chain * unit // chain.sum(axis=1, keepdims=True)
    mean, variance, zero = np.zeros((3, 3)), np.zeros((3, 3)), 0 * chain
    for move in np.ndindex(3, 3):
        marked = zero.copy()
        marked[move] = chain[move]
        power = np.block([[chain, marked, zero], [zero, chain, marked], [zero, zero, chain]])
        row = np.eye(9, dtype=int)[START].astype(object) * unit
        for bit in reversed(f"{steps:b}"):
            row = row @ power // unit if bit == "1" else row
            power = power @ power // unit
        first, pairs = row[3:6].sum(), row[6:].sum()
        mean[move] = first / unit
        variance[move] = max(((2 * pairs + first) * unit - first**2) / unit**2, 0)
    return mean, variance


@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.parametrize(
    ("sampler", "steps"),
    [
        (by_walking, 1000),
        (by_bisection, 2**40),
        (by_epochs, 3000),
        (by_epochs, 10**7),
        (by_epochs, 10**12),
    ],
)
def test_means_and_variances(sampler, steps, name):
    counts, _ = paths(sampler, name, 20_000 if steps < 10**9 else 5000, steps)
    assert (counts.sum(axis=(1, 2)) == steps).all()
    mean, variance = exact_moments(name, steps)
    assert np.all(
        np.abs(counts.mean(axis=0) - mean) <= 4.5 * np.sqrt(variance / len(counts)) + 1e-3
    )
    # A variance can be checked only where the events behind it are seen often.
    often = (counts != np.median(counts, axis=0)).sum(axis=0) > 200
    often &= name != "slow" or steps >= 10**7
    squares = (counts - mean) ** 2
    tolerance = 4.5 * squares.std(axis=0) / np.sqrt(len(counts))
    assert np.all((np.abs(squares.mean(axis=0) - variance) <= tolerance)[often])


@pytest.mark.parametrize("seed", range(3))
def test_return_and_hitting_times(seed):
    chain, home = np.random.default_rng(seed).dirichlet(np.full(6, 0.3), size=6), 2 * seed
    away = np.arange(6) != home
    hitting = np.linalg.solve(np.eye(5) - chain[away][:, away], np.ones(5))
    reduction = jax.jit(excursions.reduce_chain)(chain, jnp.int32(home))
    assert_allclose(reduction.return_time, 1 + chain[home, away] @ hitting)
    assert_allclose(reduction.hitting_time, max(hitting.max(), reduction.return_time))


def test_round_trips_are_not_used_where_home_can_be_lost():
    reduction = excursions.reduce_chain(jnp.array(CHAINS["absorbing"], float), jnp.int32(START))
    assert excursions.safe_length(reduction, jnp.array(1e14)) == 0


def test_epoch_length_is_the_largest_power_of_two_within_the_gain():
    chain, gains = np.array(CHAINS["reducible"]), np.array([1e6, 1e-4, 3e-4])
    expected = np.cumsum([np.linalg.matrix_power(chain, t)[START] @ gains for t in range(1024)])
    length = jax.jit(leaps.epoch_length)
    for leap in [1e-5, 0.001, 0.05]:
        longest = max([1] + [2**j for j in range(11) if expected[2**j - 1] <= leap])
        assert length(chain, gains, START, leap, 10**6) == longest
    assert length(chain, gains, START, 0.05, 100) == 100


@pytest.mark.long
def test_an_epoch_walks_on_out_of_idle_states_within_its_limits():
    chain = jnp.array([[0.5, 0.5], [0.1, 0.9]])

    @seed_kernel
    def epoch(stream, sums, length, limit, patience):
        idle = jnp.array([False, True])
        return leaps.draw_epoch(
            stream, 0 * limit, chain, sums, jnp.int32(0), length, limit, idle, patience
        )

    def lengths(*limits):
        counts, ends = sample(epoch, 2000, cumulative(chain), *map(jnp.asarray, limits))
        return counts.sum(axis=(1, 2)), ends

    assert not lengths(4, 10**6, 1000)[1].any()
    assert lengths(4, 10**6, 3)[0].max() == 7
    assert lengths(4, 6, 1000)[0].max() == 6
    assert lengths(1, 10**6, 1000)[0].max() == 1
