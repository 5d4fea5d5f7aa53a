"""One run's confidence sets, level by level."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.figure import Figure

from ucljax.agents.optimism import Optimist, State
from ucljax.mdp.model import MDP

Index = int | Sequence[int]

_PANELS, _LEVELS_A_PANEL = 4, 5


def outlines(
    agent: Optimist, state: State, mdp: MDP, coordinates: Sequence[Index]
) -> tuple[np.ndarray, np.ndarray]:
    """Points [L, 2, N] around each active set's shadow on two coordinates of θ, and θ* there."""
    if not isinstance(agent, Optimist):
        raise ValueError(f"{type(agent).__name__} keeps no confidence ellipsoids")
    task, levels = mdp.task, state.levels
    if levels.active.ndim:
        raise ValueError("this is a batch of runs: take one of them")
    truth = mdp.transitions if len(task.blocks) > 1 else mdp.theta[:, 0] / task.units.features
    indices = np.array([np.atleast_1d(index) for index in coordinates])
    if indices.shape != (2, truth.ndim) or np.any((indices < 0) | (indices >= truth.shape)):
        raise ValueError(f"coordinates must be two indices into a θ of shape {truth.shape}")

    def chosen(z: jax.Array) -> jax.Array:
        return agent.features.parameter(task, z)[*indices.T]

    centres = np.asarray(jax.jit(jax.vmap(chosen))(levels.estimate))
    slopes = jax.jit(jax.jacrev(chosen))(jnp.zeros_like(levels.estimate[0]))
    # A set is ẑ + β·F·u over the unit ball of u, and θ is affine in z.
    images = np.einsum("l,cnb,lnmb->lcmb", levels.radius, slopes, levels.ellipsoids().factor)
    squares, directions = np.linalg.eigh(np.einsum("lcmb,lemb->lce", images, images))
    angles = np.linspace(0, 2 * np.pi, 200)
    rims = (directions * np.sqrt(squares.clip(0))[:, None]) @ [np.cos(angles), np.sin(angles)]
    active = min(int(levels.active), levels.size)
    return (centres[:, :, None] + rims)[:active], np.asarray(truth)[*indices.T]


def confidence_ellipses(
    agent: Optimist, state: State, mdp: MDP, coordinates: Sequence[Index] = (0, 1)
) -> Figure:
    """The active sets ‖θ − θ̂_l‖ ≤ β_l of an agent's state, projected on two coordinates of θ.

    Each panel is centred on θ*, and zooms in on the next few levels. For a tabular model, a
    coordinate is a triple (s, a, s').

    >>> import ucljax
    >>> mdp, agent = ucljax.envs.hard(jax.random.key(0), d=3), ucljax.upac_uclk()
    >>> state = agent.init(jax.random.key(1), mdp.task)  # or a trace's `agent_state`
    >>> len(ucljax.report.confidence_ellipses(agent, state, mdp).axes)
    1
    """
    rims, truth = outlines(agent, state, mdp, coordinates)
    rims = rims - truth[:, None]
    extents = np.abs(rims).max(axis=(1, 2))
    thicknesses = np.linalg.svdvals(rims)[:, 1] / math.sqrt(rims.shape[2] / 2)
    panels = min(_PANELS, math.ceil(len(rims) / _LEVELS_A_PANEL))
    size = (0.3 + 3 * panels, 4)
    figure, axes = plt.subplots(1, panels, figsize=size, layout="compressed", squeeze=False)
    names = [",".join(map(str, np.atleast_1d(index))) for index in coordinates]
    x_label, y_label = (rf"$\theta_{{{name}}} - \theta^*_{{{name}}}$" for name in names)
    for ax, group in zip(axes[0], np.array_split(np.arange(len(rims)), panels), strict=True):
        colours: Any = mpl.colormaps["viridis"](np.linspace(0.9, 0, len(group)))
        for index, colour in zip(group, colours, strict=True):
            ax.plot(*rims[index], color=colour, lw=1.3, label=f"$l$ = {index + 1}")
        ax.plot(0, 0, "k+", label=r"$\theta^*$")
        # θ* lies in every set, so what a lower level has ruled out stays out of view.
        reach = 1.05 * min([extents[group].max(), *extents[: group[0]]]) or 1
        if (thickness := thicknesses[group].max()) > 1e-7 * extents[group].max():  # not a segment
            reach = min(reach, 6 * thickness)
        ax.set(xlim=(-reach, reach), ylim=(-reach, reach), xlabel=x_label, aspect="equal")
        ax.ticklabel_format(scilimits=(-2, 3), useMathText=True)
        ax.locator_params(nbins=4)
        below: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.22)}
        ax.legend(**below, ncols=3, frameon=False, fontsize="small", columnspacing=1)
    axes[0, 0].set_ylabel(y_label)
    return figure
