"""From a study to its cells: one model family and one agent at one value of every option."""

import collections
import dataclasses
import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Integer, PRNGKeyArray

from ucljax.agents.protocol import Agent, has_gain
from ucljax.envs.batching import stack
from ucljax.mdp.model import MDP
from ucljax.mdp.sources import particles_for
from ucljax.simulation.carry import DEFAULT_EPSILONS, check_rounds, checked_leap
from ucljax.simulation.rollouts import GAPS, Rollout
from ucljax.sweeps.describing.sources import AGENTS, RANDOM_FAMILIES, Source, agent_of, family_of
from ucljax.sweeps.describing.study import RESERVED, SHARED, Axes, Options, Scalar, Study

_MODEL_OPTIONS = [
    name
    for name, field in Axes.model_fields.items()
    if field.title == "model" and name not in SHARED
]
_AGENT_OPTIONS = [name for name, field in Axes.model_fields.items() if field.title == "agent"]
_RUN_OPTIONS = {"agent": "upac-uclk", "planner": "closed-form", "leap": 0.0}
_BUCKETS = 8
AUTO_LEAP = 0.05


@jax.jit
def seed_keys(seeds: Integer[Array, " N"]) -> tuple[PRNGKeyArray, PRNGKeyArray]:
    """The key of each seed's model, and of its run: `jax.random.split(jax.random.key(seed))`."""
    words = jnp.stack([seeds >> 32, seeds], axis=1).astype(jnp.uint32)  # whatever JAX's settings
    keys = jax.vmap(jax.random.split)(jax.random.wrap_key_data(words, impl="threefry2x32"))
    return keys[:, 0], keys[:, 1]


@dataclasses.dataclass(frozen=True)
class Cell:
    """Everything that decides the result of a seed."""

    family: Source
    agent_source: Source
    options: Options
    instance: int | None
    tol: float | None
    dtype: str
    epsilons: tuple[float, ...]
    rollout: Rollout | None = None
    pad_to: int | None = None

    @property
    def leap(self) -> float:
        """η."""
        return float(self.options["leap"])

    @property
    def can_leap(self) -> bool:
        """Whether the agent and the dtype allow an η above 0."""
        return self.dtype == "float64" and has_gain(self.agent())

    @property
    def fixed_probes(self) -> bool:
        """Whether `mistakes` counts by the rollout gap."""
        return bool(self.rollout and self.rollout.probes)

    @property
    def particles(self) -> int | None:
        """For each source, where the model is integrated on a sample of its states."""
        task = self.outline.task
        return None if not task.sources or task.sources.exact else task.states // task.value_size

    def own(self, options: Options) -> Options:
        """What decides this family's and this agent's results among `options`, with defaults."""
        taken = _defaults(self.family, self.agent_source)
        defaults = {name: value for name, value in taken.items() if isinstance(value, Scalar)}
        return defaults | {k: v for k, v in options.items() if k in {"agent", "leap", *taken}}

    @property
    def ignored(self) -> list[str]:
        """The recorded options that only other agents take."""
        return [name for name in self.options if name not in self.own(self.options)]

    @functools.cached_property
    def witness(self) -> list[float]:
        """Numbers that change with a model of the user's own family, and so with its data."""
        if self.family.fingerprint is None:
            return []
        mdp = dataclasses.replace(self, pad_to=None, dtype="float64").first_model()
        task = mdp.task
        theta = mdp.theta if mdp.truth is None else mdp.truth
        kernel = (theta, mdp.start, task.raw.features, task.raw.norm_bound, task.successors)
        parts = (*kernel, task.rewards, task.units[:3], task.gamma)
        flat = [np.ravel(0 if part is None else part) for part in parts]
        return [float(part @ (2 + np.cos(np.arange(part.size)))) for part in flat]

    def agent(self) -> Agent[Any]:
        """The cell's agent."""
        source = self.agent_source
        agent = source({**self.options, "tol": self.tol})
        if not isinstance(agent, Agent):
            raise ValueError(f"{source.name} returned a {type(agent).__name__}, not a ucljax.Agent")
        return agent

    def model(self, key: PRNGKeyArray) -> MDP:
        """The model of one key, in the cell's dtype."""
        given = {**self.options, "dtype": np.dtype(self.dtype), "pad_to": self.pad_to}
        mdp = self.family(given, key)
        if not isinstance(mdp, MDP):
            raise ValueError(
                f"{self.family.name} returned a {type(mdp).__name__}, not a ucljax.MDP"
            )
        return jax.tree.map(
            lambda leaf: leaf.astype(self.dtype) if leaf.dtype.kind == "f" else leaf, mdp
        )

    @functools.cached_property
    def _traced_outline(self) -> MDP | None:
        try:
            return jax.eval_shape(self.model, jax.random.key(0))
        except jax.errors.JAXTypeError:  # the family computes on the host
            return None

    @functools.cached_property
    def outline(self) -> MDP:
        """The shapes of a model, found without building one where the family can be traced."""
        traced = self._traced_outline
        return jax.eval_shape(lambda mdp: mdp, self.first_model()) if traced is None else traced

    def first_model(self) -> MDP:
        """The model of `instance`, or of seed 0."""
        return self.model(seed_keys(np.array([self.instance or 0]))[0][0])

    def models(self, seeds: Integer[np.ndarray, " N"]) -> MDP:
        """The batch of models that these seeds meet."""
        seeds = seeds if self.instance is None else np.full_like(seeds, self.instance)
        keys, _ = seed_keys(seeds)
        if self._traced_outline is not None:
            return jax.vmap(self.model)(keys)
        _, first, rows = np.unique(seeds, return_index=True, return_inverse=True)
        return jax.tree.map(lambda leaf: leaf[rows], stack([self.model(keys[i]) for i in first]))


def listed_cells(study: Study, particles: Any = None) -> list[Cell]:
    """The study's cells, with no ε yet. No model is built.

    A family that leaves its `particles` open gets this number, or else one that suits the rounds.
    """
    family, grids = family_of(study.family), study.grids()
    if _taken(family).get("particles", 0) is None:
        rounds = (study.max_rounds or 10**6) if study.until_settled else study.rounds
        grids = [{"particles": (particles or particles_for(rounds),)} | grid for grid in grids]
    specs = dict.fromkeys(spec for grid in grids for spec in grid.get("agent", ["upac-uclk"]))
    agents = {spec: agent_of(spec) for spec in specs}
    names = collections.Counter(agent.name for agent in agents.values())
    for spec, agent in agents.items():
        if names[agent.name] > 1:  # as two partials of one function are
            agents[spec] = dataclasses.replace(agent, name=f"{agent.name}#{agent.fingerprint:.6}")
    given_names = {name for grid in grids for name in grid} - _RUN_OPTIONS.keys()
    if any(set(grid.get("planner", ())) - {"closed-form"} for grid in grids):
        given_names.add("planner")
    _check_options(given_names, family, list(agents.values()))
    sizes = {"forks": study.rollout_forks, "probes": study.rollout_probes}
    rollout = GAPS[study.gap]
    rollout = rollout and dataclasses.replace(rollout, **{k: n for k, n in sizes.items() if n})

    # Agents that ignore an option are labelled with another's default, so that they share a grid.
    sources = [family, *agents.values()]
    shared = [agent_of("upac-uclk")] if any(a.name in AGENTS for a in agents.values()) else []
    defaults = (item for a in [*shared, *agents.values()] for item in _defaults(family, a).items())
    labels: dict[str, Any] = {k: v for k, v in defaults if isinstance(v, Scalar)}
    labels |= {name: value for name, value in _RUN_OPTIONS.items() if name not in labels}
    cells: dict[frozenset[Any], Cell] = {}
    for grid in grids:
        for values in itertools.product(*grid.values()):
            given = dict(zip(grid, values, strict=True))
            agent = agents[given.get("agent", "upac-uclk")]
            _check_distinct(family, agent, given)
            unset = labels | _defaults(family, agent)
            options = {name: _like(unset.get(name), value) for name, value in given.items()}
            options = unset | options | {"agent": agent.name}
            options = {k: v for k, v in options.items() if isinstance(v, Scalar)}
            cell = Cell(family, agent, options, study.instance, study.tol, study.dtype, (), rollout)
            if study.until_settled and "leap" not in given and cell.can_leap:
                options["leap"] = AUTO_LEAP
            cells.setdefault(frozenset(options.items()), cell)

    listed = list(cells.values())
    for source in sources:
        for name, parameter in source.parameters.items():
            if parameter.default is parameter.empty and any(name not in c.options for c in listed):
                raise ValueError(f"{source.name} needs a value for {name!r}")
    return listed


def cells_of(study: Study, particles: Any = None) -> list[Cell]:
    """The study's cells, checked. Call it with 64-bit types on."""
    check_rounds(study.rounds, study.dtype)
    listed = listed_cells(study, particles)
    # A random family's model is not built here, since its size may not fit.
    span, scale, gamma = 1.0, 1.0, 0.0
    if listed[0].family.name not in RANDOM_FAMILIES:
        task = listed[0].first_model().task
        span, scale, gamma = map(float, (task.units.span, task.units.scale, task.gamma))
    epsilons = study.epsilon or tuple(span * epsilon for epsilon in DEFAULT_EPSILONS)
    listed = [dataclasses.replace(cell, epsilons=epsilons) for cell in _padded(listed)]
    for cell in listed:
        checked_leap(cell.leap, cell.dtype, cell.agent())
        cell.agent().check_task(cell.outline.task)
        cell.agent().check(
            float(cell.options.get("gamma", gamma)), cell.dtype, min(epsilons) / scale
        )
    return listed


def _taken(source: Source) -> dict[str, Any]:
    """The options of a cell that a source takes, with its defaults."""
    own = (name for name in source.parameters if name not in RESERVED)
    names = (name for name in (*_MODEL_OPTIONS, *_AGENT_OPTIONS, *own) if name in source.parameters)
    return {name: source.parameters[name].default for name in names}


def _defaults(family: Source, agent: Source) -> dict[str, Any]:
    """What a family and an agent take, and its defaults. No agent's default shapes the model."""
    found = _taken(family)
    for name, value in _taken(agent).items():
        if name in _MODEL_OPTIONS:
            found.setdefault(name, None)
        elif name not in found or isinstance(value, Scalar):
            found[name] = value
    return found


def _check_distinct(family: Source, agent: Source, given: Options) -> None:
    shared = _defaults(family, agent)
    for name, value in _taken(family).items():
        if name not in given and isinstance(value, Scalar) and value != shared[name]:
            raise ValueError(
                f"{family.name} and {agent.name} both take {name!r}, with the defaults {value} and "
                f"{shared[name]}; give it one value, or rename yours"
            )


def _like(default: Any, value: Any) -> Any:
    """A number in the type of its default, where that holds it exactly."""
    numbers = {type(default), type(value)} == {int, float} and math.isfinite(value)
    return type(default)(value) if numbers and type(default)(value) == value else value


def _check_options(given: set[str], family: Source, agents: list[Source]) -> None:
    for name in sorted(given):
        if name in _MODEL_OPTIONS:
            takers = [family]
        else:
            takers = agents if name in _AGENT_OPTIONS else [family, *agents]
        if not any(name in source.parameters for source in takers):
            owners = " or ".join(source.name for source in takers)
            raise ValueError(f"{name.replace('_', '-')} is not an option of {owners}")


def _padded(cells: list[Cell]) -> list[Cell]:
    """Pad each d to the largest in its bucket, so that a few programs serve them all."""
    if not {"pad_to", "d"} <= cells[0].family.parameters.keys():
        return cells
    sizes = {int(cell.options["d"]) for cell in cells}
    step = 1 if len(sizes) <= _BUCKETS else math.ceil((max(sizes) - min(sizes) + 1) / _BUCKETS)
    largest = {(max(sizes) - d) // step: d for d in sorted(sizes)}
    return [
        dataclasses.replace(cell, pad_to=largest[(max(sizes) - int(cell.options["d"])) // step])
        for cell in cells
    ]
