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
from ucljax.envs import gym, inputs
from ucljax.envs.files import read_file
from ucljax.envs.moves import moves_of
from ucljax.envs.rewards import Rewards, penalised
from ucljax.envs.tables import Table, starting_in
from ucljax.envs.tabular import model_of
from ucljax.envs.tasks import checked_gamma
from ucljax.mdp.model import MDP
from ucljax.names import nearest
from ucljax.sweeps.describing.fingerprints import fingerprint
from ucljax.sweeps.describing.study import Study, names_a_file

# Rewards of the random families lie in [0, 1]. The fixed ones take no key.
RANDOM_FAMILIES: dict[str, Callable[..., MDP]] = {
    "mixture": envs.mixture,
    "hard": envs.hard,
    "gridworld": envs.gridworld,
    "bitstrings": envs.bitstrings,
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
    table: Callable[..., Table] | None = None  # of a cell's options, where the model is a table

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
    if isinstance(spec, str) and names_a_file(spec):
        return _file_family(Path(spec).expanduser())
    if isinstance(spec, str) and spec.lower().startswith("gym:"):
        return _gym_family(spec[4:])
    source = _resolve(spec, "family", RANDOM_FAMILIES | FIXED_FAMILIES)
    return dataclasses.replace(source, keyed=source.name not in FIXED_FAMILIES)


def agent_of(spec: str | Callable[..., Any]) -> Source:
    """A built-in agent, or a user's function from numbers to an agent."""
    return _resolve(spec, "agent", AGENTS)


def names_own_code(study: Study) -> bool:
    """Whether a study's family, or any of its agents, is a function of the user's."""
    family = study.family
    data = isinstance(family, str) and (names_a_file(family) or family.lower().startswith("gym:"))
    agents = {agent for grid in study.grids() for agent in grid.get("agent", ())}
    return not (data or family in RANDOM_FAMILIES | FIXED_FAMILIES) or not agents <= AGENTS.keys()


def _once_each(build: Callable[..., Any]) -> Callable[..., Any]:
    """`build`, called on the host, once for each set of arguments. Unlike `cache`, it pickles."""
    built: dict[str, Any] = {}

    @functools.wraps(build)
    def remembered(*ordered: Any, **named: Any) -> Any:
        if (key := repr((ordered, sorted(named.items())))) not in built:
            with jax.ensure_compile_time_eval():
                built[key] = jax.device_get(build(*ordered, **named))
        return built[key]

    return remembered


def _marked(digest: str, rewards: Rewards, gamma: float) -> str:
    """Where a penalty is masked, runs stored with it as a reward are of another model."""
    return f"masked-{digest}" if penalised(rewards, gamma).any() else digest


def _file_family(path: Path) -> Source:
    file = read_file(path)
    checked_gamma(own_gamma := file.gamma)

    def of_features(gamma: float = own_gamma, dtype: Any = float) -> MDP:
        return file.model(gamma, None, dtype)

    if file.table is None:
        rewards = np.squeeze(inputs.numbers("rewards", file.arrays["rewards"]))
        digest = _marked(file.digest, rewards, own_gamma) if rewards.ndim == 2 else file.digest
        return Source(path.name, _once_each(of_features), digest)
    table = file.table

    def started(start_state: Any = None, **_: Any) -> Table:
        return table if start_state is None else starting_in(table, start_state)

    def of_table(
        gamma: float = own_gamma,
        support: Any = "unknown",
        start_state: Any = None,
        dtype: Any = float,
    ) -> MDP:
        return model_of(started(start_state), gamma, support, dtype)

    digest = _marked(file.digest, table.rewards, own_gamma)
    return Source(path.name, _once_each(of_table), digest, table=started)


def _gym_family(name: str) -> Source:
    env = gym.made(name)
    plain = moves_of(env)
    arguments = {k: v for k, v in gym.arguments_of(env).items() if k not in Study.model_fields}
    moves = _once_each(lambda **given: gym.checked_moves(gym.made(name, **given)))

    def table(gamma: float, episodic: Any, **options: Any) -> Table:
        given = {k: v for k, v in options.items() if k in arguments}
        return gym.table_of_moves(moves(**given), gamma, episodic)

    def family(**given: Any) -> MDP:
        options = own | given
        return model_of(table(**options), options["gamma"], options["support"], options["dtype"])

    own: dict[str, Any] = {
        "gamma": 0.9,
        "episodic": gym.default_episodic(plain),
        "support": "unknown",
        "dtype": float,
    }
    function: Any = _once_each(family)
    function.__signature__ = inspect.Signature(
        [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
            for name, default in (arguments | own).items()
        ]
    )
    digest = joblib.hash((repr(env.unwrapped.P), plain.start))
    digest = _marked(digest, gym.table_of_moves(plain, 0.9, "restart").rewards, 0.9)
    return Source(f"gym:{name}", function, digest, table=table)


def _resolve(spec: Any, kind: str, built_in: Mapping[str, Callable[..., Any]]) -> Source:
    for name, function in built_in.items():
        if spec in (name, function):
            return Source(name, function)
    if callable(spec):
        inner = getattr(spec, "func", spec)
        name = f"{inner.__module__}:{getattr(inner, '__qualname__', type(inner).__name__)}"
        return Source(name, spec, fingerprint(spec))
    if ":" not in spec:
        others = ", a model file, gym:ID, STUDY.toml" if kind == "family" else ""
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
