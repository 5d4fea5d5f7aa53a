"""The agents to compare with, in plain NumPy. `step` learns one transition and plans if due."""

import numpy as np

from tests.reference import Reference, optimal_value


class Vtr(Reference):
    def __init__(self, *model, **options):
        super().__init__(*model, levels=1, **options)

    def step(self, *transition):
        self.observe([transition])
        self.plan()


class Uclk(Vtr):
    def plan(self):
        determinant, self.sweeps = np.linalg.det(self.sigma[0]), 0
        if determinant >= 2 * getattr(self, "planned_at", 0):
            self.planned_at = determinant
            super().plan()


class UclkPlus(Uclk):
    t, floored = 1, 0

    def plan(self):
        if self.t == 1:
            self.ridge = self.bound**-2
            self.sigma *= self.ridge
            self.square_sigma, self.square_moment = self.sigma[0].copy(), self.moment[0].copy()
        super().plan()

    def radii(self):
        t, d, h, ridge = self.t, self.d, self.horizon, self.ridge
        lengths = np.linalg.norm(self.psi, axis=3).sum(axis=2)
        kappa = np.max(lengths + np.linalg.norm(self.psi.sum(axis=2), axis=2)) / 2
        g, j = np.log(12 * t**2 / self.delta), np.log(1 + t * kappa**2 / ridge)
        fourth = np.log(1 + t * kappa**2 * h**4 / (d * ridge))
        radii = [
            8 * np.sqrt(d * j * g) + 4 * np.sqrt(d) * g,
            8 * d * np.sqrt(j * g) + 4 * np.sqrt(d) * g,
            8 * np.sqrt(d * h**4 * fourth * g) + 4 * h**2 * g,
        ]
        return self.scale * (np.array(radii) + np.sqrt(ridge) * self.bound)

    def radius(self, index):
        return self.radii()[0]

    def step(self, s, a, reached):
        h, (_, check, tilde) = self.horizon, self.radii()
        base, psi, v = self.base[s, a], self.psi[s, a], self.value - self.value.min()
        x, x2 = v @ psi, v**2 @ psi
        mean = base @ v + x @ self.estimate(0)
        square = base @ v**2 + x2 @ np.linalg.solve(self.square_sigma, self.square_moment)
        variance = np.clip(square, 0, h**2) - np.clip(mean, 0, h) ** 2
        variance += min(h**2, 2 * h * check * self.width(0, x))
        variance += min(h**2, tilde * np.sqrt(x2 @ np.linalg.solve(self.square_sigma, x2)))
        self.floored += variance < h**2 / self.d
        weight, x = 1 / max(h**2 / self.d, variance), self.value @ psi
        self.sigma[0] += weight * np.outer(x, x)
        self.moment[0] += weight * x * (self.value[reached] - base @ self.value)
        self.square_sigma += np.outer(x2, x2)
        self.square_moment += x2 * (v[reached] ** 2 - base @ v**2)
        self.t += 1
        self.plan()


def mbie_q(counts, rewards, gamma, scale, delta):
    """MBIE-EB's Q for counts [S, A, S], by plain value iteration."""
    horizon, visits = 1 / (1 - gamma), counts.sum(axis=2)
    n = np.maximum(visits, 1)
    bonus = scale * horizon / 2 * np.sqrt(2 * np.log(rewards.size * n * (n + 1) / delta) / n)
    q = np.zeros_like(rewards)
    for _ in range(250):
        q = rewards + bonus + gamma * counts @ q.max(axis=1) / n
        q = np.where(visits > 0, np.minimum(q, horizon), horizon)
    return q


def optimal_q(transitions, rewards, gamma):
    return rewards + gamma * transitions @ optimal_value(transitions, rewards, gamma)
