"""The agents beside each other, and the planners beside CVXPY."""

import statistics

import cvxpy as cp
import jax
import numpy as np

import ucljax
from benchmarks.common import rates, ratios, timed
from tests.convex import confidence_set
from tests.helpers import features_of
from ucljax.core.forms import seed_kernel
from ucljax.mdp.features import Features
from ucljax.sweeps.describing.sources import AGENTS

CASES = {
    "S = A = d = 2": {"states": 2, "actions": 2, "d": 2, "seeds": 512, "rounds": 10_000},
    "S = 8, A = 4, d = 8": {"seeds": 128, "rounds": 10_000},
    "S = 32, A = 8, d = 32": {"states": 32, "actions": 8, "d": 32, "seeds": 8, "rounds": 10_000},
    "d = 4, leaping to 1e9": {"d": 4, "seeds": 32, "rounds": 10**9, "leap": 0.05},
}


def agents(repeats):
    """Each agent's rate over UPAC-UCLK's, on `mixture` at radius scale 0.1."""
    reference = {}
    for agent in [*AGENTS, "examples.rmax:RMax"]:
        row = {"agent": agent}
        for label, options in CASES.items():
            if agent == "psrl" and "leap" in options:
                row[label] = "n/a"
                continue
            scale = {"radius_scale": 0.1} if agent in AGENTS else {}
            ours, _ = rates(repeats, "mixture", agent=agent, **scale, **options)
            row[label] = ratios(ours, statistics.median(reference.setdefault(label, ours)))
        yield row


def cvxpy_planner(mdp, own_row):
    """A sweep's maxima from one problem per pair, each built once with parameters."""
    basis, features = np.asarray(mdp.task.centred.basis), features_of(mdp).swapaxes(0, 1)
    features = features.reshape(-1, *features.shape[2:])
    base, psi = features.mean(axis=2), features @ basis
    n = basis.shape[1]
    x, root, centre = cp.Parameter(n), cp.Parameter((n, n)), cp.Parameter(n)
    problems = []
    for pair in range(len(features)):
        z, rows = cp.Variable(n), [pair] if own_row else slice(None)
        valid = base[rows].ravel() + psi[rows].reshape(-1, n) @ z >= 0
        problems.append(cp.Problem(cp.Maximize(x @ z), [cp.norm(root @ z - centre) <= 1, valid]))

    def maxima(value, estimate, factor, radius):
        root.value = np.linalg.inv(radius * factor[:, :, 0])
        centre.value, found = root.value @ estimate[:, 0], []
        for problem, rows, known in zip(problems, psi, base @ value, strict=True):
            x.value = value @ rows
            found.append(known + problem.solve(solver=cp.CLARABEL))
        return np.array(found)

    return maxima


@seed_kernel
def cold_maxima(task, value, ellipsoid, *, planner):
    known, x = Features(centred=True).at_all_pairs(task, value[:, None])
    return known + ucljax.valid_max(planner, task, x, *ellipsoid).bound


def planner_calls(repeats):
    """All 32 maxima of one set at d = 8, from a cold start, beside CVXPY with Clarabel."""
    mdp, rng = ucljax.envs.mixture(jax.random.key(7)), np.random.default_rng(7)
    for name, planner in [("row", ucljax.row_planner()), ("exact", ucljax.ExactPlanner())]:
        theirs = cvxpy_planner(mdp, own_row=name == "row")

        def ours(*problem, planner=planner):
            return cold_maxima(*problem, planner=planner)

        for kind, size in {"large": 10, "medium": 1, "small": 0.2}.items():
            sets = [
                (rng.permutation(np.linspace(0, 1, 8)), confidence_set(mdp, rng, size, condition=5))
                for _ in range(10)
            ]
            placed = jax.device_put([(mdp.task, *problem) for problem in sets])
            _, slow = timed(repeats, lambda f, sets: [f(v, *e) for v, e in sets], theirs, sets)
            _, fast = timed(repeats, lambda f, sets: [f(*s) for s in sets], ours, placed)
            errors = [ours(*p) - theirs(v, *e) for p, (v, e) in zip(placed, sets, strict=True)]
            yield {
                "planner": name,
                "sets": kind,
                "CVXPY, ms": [100 * taken for taken in slow],
                "ucljax, ms": [100 * taken for taken in fast],
                "ratio": ratios(slow, fast),
                "largest excess, over the span of V": float(np.max(errors)),
            }
