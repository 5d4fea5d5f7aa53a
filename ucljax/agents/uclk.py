"""The rivals that keep one level: UCRL-VTR (Ayoub et al. 2020) and UCLK (Zhou, He and Gu 2021)."""

from typing import Any

from jaxtyping import ArrayLike

from ucljax.agents.parts import Ridge
from ucljax.agents.upac import UpacUclk, optimist
from ucljax.planning.dual import Planner


def ucrl_vtr(
    radius_scale: ArrayLike = 1.0,
    *,
    delta: ArrayLike = 0.05,
    ridge: ArrayLike = 1.0,
    centred: bool = True,
    planner: str | Planner = "closed-form",
    tol: ArrayLike | None = None,
) -> UpacUclk:
    """UCRL-VTR, discounted, with the radius, the planner and the arguments of `upac_uclk`.

    It keeps one set, with Σ = λI + Σ_t x_t·x_tᵀ.

    >>> import jax, ucljax
    >>> task, agent = ucljax.envs.hard(jax.random.key(0), d=3).task, ucljax.ucrl_vtr()
    >>> print(agent.values(agent.init(jax.random.key(1), task), task).round(2))
    [8.26 9.17]
    """
    return optimist(
        Ridge(), radius_scale, delta=delta, ridge=ridge, centred=centred, planner=planner, tol=tol
    )


def uclk(
    radius_scale: ArrayLike = 1.0,
    *,
    delta: ArrayLike = 0.05,
    ridge: ArrayLike = 1.0,
    centred: bool = True,
    planner: str | Planner = "closed-form",
    tol: ArrayLike | None = None,
) -> UpacUclk:
    """UCLK, which is `ucrl_vtr` with a new plan only when det Σ has doubled.

    >>> import jax, ucljax
    >>> task, agent = ucljax.envs.hard(jax.random.key(0), d=3).task, ucljax.uclk()
    >>> print(agent.values(agent.init(jax.random.key(1), task), task).round(2))
    [8.26 9.17]
    """
    shared: dict[str, Any] = {"delta": delta, "centred": centred, "planner": planner, "tol": tol}
    return optimist(Ridge(), radius_scale, ridge=ridge, on_doubling=True, **shared)
