"""The rivals that keep one level: UCRL-VTR (Ayoub et al. 2020) and UCLK (Zhou, He and Gu 2021)."""

from jaxtyping import ArrayLike

from ucljax.agents.optimism import settings
from ucljax.agents.parts import EveryRound, OnDoubling, Ridge
from ucljax.agents.upac import UpacUclk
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
    """UCRL-VTR, discounted, with the radius, the planner and the arguments of `upac_uclk`."""
    shared = settings(radius_scale, delta, ridge, centred, planner, tol)
    return UpacUclk(Ridge(), EveryRound, *shared)


def uclk(
    radius_scale: ArrayLike = 1.0,
    *,
    delta: ArrayLike = 0.05,
    ridge: ArrayLike = 1.0,
    centred: bool = True,
    planner: str | Planner = "closed-form",
    tol: ArrayLike | None = None,
) -> UpacUclk:
    """UCLK, which is `ucrl_vtr` with a new plan only when det Σ has doubled."""
    shared = settings(radius_scale, delta, ridge, centred, planner, tol)
    return UpacUclk(Ridge(), OnDoubling, *shared)
