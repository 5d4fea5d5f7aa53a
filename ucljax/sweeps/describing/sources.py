"""Families and agents, from the names, files and functions that users give."""

import dataclasses
import functools
import inspect
import pkgutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import joblib
import numpy as np
from jaxtyping import PRNGKeyArray

from ucljax import envs
from ucljax.agents.mbie import mbie_eb
from ucljax.agents.psrl import psrl
from ucljax.agents.uclk import uclk, ucrl_vtr
from ucljax.agents.uclk_plus import uclk_plus
from ucljax.agents.upac import upac_uclk
from ucljax.envs.files import from_arrays, read_arrays
from ucljax.envs.gym import read_table
from ucljax.mdp.model import MDP
from ucljax.names import nearest
from ucljax.sweeps.describing.fingerprints import fingerprint

# Rewards of the random families lie in [0, 1]. The fixed ones take no key.
RANDOM_FAMILIES: dict[str, Callable[..., MDP]] = {
    "mixture": envs.mixture,
    "hard": envs.hard,
    "gridworld": envs.gridworld,
}
FIXED_FAMILIES: dict[str, Callable[..., MDP]] = {
    "riverswim": envs.riverswim,
    "sixarms": envs.sixarms,
}
AGENTS: dict[str, Callable[..., Any]] = {
    "upac-uclk": upac_uclk,
    "uclk": uclk,
    "uclk-plus": uclk_plus,
    "ucrl-vtr": ucrl_vtr,
    "psrl": psrl,
    "mbie-eb": mbie_eb,
}


@dataclasses.dataclass(frozen=True)
class Source:
    """A function that makes models or agents."""

    name: str
    function: Callable[..., Any]
    fingerprint: str | None = None  # None for a built-in one
    importable: bool = False  # given as module:function, so each process imports its own
    keyed: bool = False  # its first argument is a key

    @functools.cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        """The parameters that options can fill."""
        parameters = list(inspect.signature(self.function).parameters.values())[self.keyed :]
        return {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}

    def __call__(self, options: Mapping[str, Any], key: PRNGKeyArray | None = None) -> Any:
        """Call the function with those of `options` that it takes."""
        taken = {k: v for k, v in options.items() if k in self.parameters and v is not None}
        return self.function(key, **taken) if self.keyed else self.function(**taken)


def family_of(spec: str | Callable[..., Any]) -> Source:
    """A built-in family, a model file, `gym:ID`, or a function from a key to a model."""
    if isinstance(spec, str) and spec.lower().endswith(".npz"):
        return _file_family(Path(spec).expanduser())
    if isinstance(spec, str) and spec.lower().startswith("gym:"):
        return _gym_family(spec[4:])
    source = _resolve(spec, "family", RANDOM_FAMILIES | FIXED_FAMILIES)
    return dataclasses.replace(source, keyed=source.name not in FIXED_FAMILIES)


def agent_of(spec: str | Callable[..., Any]) -> Source:
    """A built-in agent, or a user's function from numbers to an agent."""
    return _resolve(spec, "agent", AGENTS)


def _file_family(path: Path) -> Source:
    arrays = read_arrays(path)
    mdp = jax.tree.map(np.asarray, from_arrays(arrays))
    own_gamma = float(mdp.task.gamma)

    def family(gamma: float = own_gamma) -> MDP:
        return mdp._replace(task=mdp.task._replace(gamma=np.float64(gamma)))

    return Source(
        path.name, family, joblib.hash({k: np.ascontiguousarray(v) for k, v in arrays.items()})
    )


def _gym_family(name: str) -> Source:
    table = read_table(name)

    def family(gamma: float = 0.9, episodic: Any = "restart") -> MDP:
        return envs.from_gymnasium(table, gamma, episodic=episodic)

    return Source(f"gym:{name}", family, joblib.hash((repr(table.P), table.initial_state_distrib)))


def _resolve(spec: Any, kind: str, built_in: Mapping[str, Callable[..., Any]]) -> Source:
    for name, function in built_in.items():
        if spec in (name, function):
            return Source(name, function)
    if callable(spec):
        inner = getattr(spec, "func", spec)
        name = f"{inner.__module__}:{getattr(inner, '__qualname__', type(inner).__name__)}"
        return Source(name, spec, fingerprint(spec))
    if ":" not in spec:
        others = ", MODEL.npz, gym:ID, STUDY.toml" if kind == "family" else ""
        raise ValueError(
            f"unknown {kind} {spec!r}; did you mean {nearest(spec, built_in)!r}? "
            f"Choose from {', '.join(built_in)}{others} or module:function"
        )
    try:
        function = pkgutil.resolve_name(spec)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise ValueError(f"cannot import the {kind} {spec!r}: {error}") from None
    if not callable(function):
        raise ValueError(f"the {kind} {spec!r} is not a function")
    return Source(spec, function, fingerprint(function), importable=True)
