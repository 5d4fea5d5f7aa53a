"""UPAC-UCLK in slow, plain NumPy, with none of the product's shortcuts.

Every level of the stack is summed in full and inverted afresh, the centring comes from an SVD,
and every active level is evaluated in every sweep.
"""

import numpy as np
import scipy.linalg
import scipy.optimize


def policy_value(transitions, rewards, gamma, policy):
    states = np.arange(len(policy))
    system = np.eye(len(policy)) - gamma * transitions[states, policy]
    return np.linalg.solve(system, rewards[states, policy])


def optimal_value(transitions, rewards, gamma):
    """V* as the least V with V ≥ r + γPV, by linear programming."""
    states = len(rewards)
    rows = (gamma * transitions - np.eye(states)[:, None]).reshape(-1, states)
    return scipy.optimize.linprog(np.ones(states), rows, -rewards.ravel(), bounds=(None, None)).x


class Reference:
    def __init__(
        self, features, rewards, gamma, bound, order, *, centred=True, radius_scale=1.0,
        ridge=1.0, delta=0.05, levels=40, inheritance=0.5, tol=1e-4,
    ):  # fmt: skip
        self.rewards, self.gamma, self.order, self.centred = rewards, gamma, order, centred
        self.scale, self.ridge, self.delta, self.tol = radius_scale, ridge, delta, tol
        self.inheritance, self.horizon, self.d = inheritance, 1 / (1 - gamma), features.shape[-1]
        self.support = np.any(features != 0, axis=-1)
        offset, self.basis = np.zeros(self.d), np.eye(self.d)
        if centred:
            sums = features.sum(axis=2).reshape(-1, self.d)
            offset = np.linalg.pinv(sums, rcond=1e-9) @ np.ones(len(sums))
            self.basis = scipy.linalg.null_space(sums, rcond=1e-9)
        self.base, self.psi = features @ offset, features @ self.basis
        self.bound = np.sqrt(max(bound**2 - offset @ offset, 0))
        size = self.basis.shape[1]
        self.sigma = np.tile(ridge * np.eye(size), (levels, 1, 1))
        self.moment = np.zeros((levels, size))
        self.active = 1
        self.value = np.full(len(rewards), 0.0 if centred else self.horizon)
        self.plan()

    def estimate(self, index):
        return np.linalg.solve(self.sigma[index], self.moment[index])

    def radius(self, index):
        level = index + 1
        log_det = np.linalg.slogdet(self.sigma[index] / self.ridge)[1]
        noise = np.sqrt(log_det + 2 * np.log(level * (level + 1) / self.delta))
        return self.scale * (self.horizon / 2 * noise + np.sqrt(self.ridge) * self.bound)

    def width(self, index, x):
        return np.sqrt(np.sum((x @ np.linalg.inv(self.sigma[index])) * x, axis=-1))

    def regressors(self):
        return self.base @ self.value, np.einsum("sati,t->sai", self.psi, self.value)

    def plan(self):
        anchor, bound = np.zeros(self.support.shape), np.full(self.rewards.shape, np.inf)
        self.sweeps = 0
        while True:
            self.sweeps += 1
            value, (known, x) = self.value, self.regressors()
            uppers = [
                known + x @ self.estimate(i) + self.radius(i) * self.width(i, x)
                for i in range(self.active)
            ]
            low = np.where(self.support, value, np.inf).min(axis=2)
            high = np.where(self.support, value, -np.inf).max(axis=2)
            fresh = np.clip(np.min(uppers, axis=0), low, high)
            carried = bound + np.where(self.support, value - anchor, -np.inf).max(axis=2)
            renewed = fresh <= carried
            anchor[renewed], bound[renewed] = value, fresh[renewed]
            q = self.rewards + self.gamma * np.minimum(fresh, carried)
            backup = q.max(axis=1)
            change = backup - value
            if (np.ptp(change) if self.centred else np.abs(change).max()) <= self.tol:
                break
            self.value = backup - backup.min() if self.centred else backup
        self.policy = np.array(
            [next(a for a in self.order if row[a] >= row.max() - 1e-12) for row in q]
        )

    def level_of(self, x):
        if np.linalg.norm(x) <= 1e-11 * self.horizon:
            return 0
        for level in range(1, self.active + 1):
            if self.width(level - 1, x) >= 2.0**-level * np.sqrt(self.d) * self.horizon:
                return level
        return min(self.active + 1, len(self.sigma))

    def observe(self, transitions):
        """Learn from transitions that all meet one frozen agent. Returns their levels."""
        known, regressors = self.regressors()
        assigned = [self.level_of(regressors[s, a]) for s, a, _ in transitions]
        for (s, a, reached), first in zip(transitions, assigned, strict=True):
            x = regressors[s, a]
            for level in range(first, len(self.sigma) + 1) if first else ():
                weight = self.inheritance ** (level - first)
                self.sigma[level - 1] += weight * np.outer(x, x)
                self.moment[level - 1] += weight * x * (self.value[reached] - known[s, a])
        self.active = max(self.active, *assigned)
        return assigned
