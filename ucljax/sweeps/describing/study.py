"""The one description of a study, shared by the command line, study files and `sweep`."""

import math
import re
import tomllib
from collections.abc import Callable, Collection, Iterable, Mapping
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field

from ucljax.names import tidy_keys
from ucljax.sweeps.measurements import MEASUREMENTS

MAX_CELLS = 10_000
MAX_RUNS = 10**7

# Options that are also free for a user's own family or agent to take, under `set`.
SHARED = {"bits", "sources", "particles", "support", "misspecification", "max_rounds", "device"}

Item = TypeVar("Item")
Scalar = bool | int | float | str
Options = dict[str, Scalar]


def _whole(value: Any) -> int:
    """An integer, however it is written: 1000000, 1_000_000, 1e6 or 1e6 as a float."""
    try:
        number = Decimal(str(value))
        if number.adjusted() < 30 and number == int(number):
            return int(number)
    except InvalidOperation, ValueError, OverflowError:
        pass
    raise ValueError("expected a whole number such as 1000 or 1e3")


def _items(value: Any) -> list[Any]:
    """One value, a list, or text with commas and ranges, as a list."""
    if isinstance(value, range) and (size := (value.stop - value.start) // value.step) > MAX_CELLS:
        raise ValueError(f"a range of {size:,} values; the limit is {MAX_CELLS:,}")
    if isinstance(value, str):
        if "," in value:
            return _items([part for part in value.split(",") if part.strip()])
        if ".." not in value:
            return [value.strip()]
        first, last = map(_whole, value.split("..", 1))
        if first > last:
            raise ValueError("a range must go upwards, as in 2..32")
        return _items(range(first, last + 1))
    if hasattr(value, "tolist"):
        return _items(value.tolist())
    if isinstance(value, Iterable) and not isinstance(value, Mapping):
        return [item for part in value for item in _items(part)]
    return [value]


def _distinct[Item](values: tuple[Item, ...]) -> tuple[Item, ...]:
    if not values:
        raise ValueError("needs at least one value")
    return tuple(dict.fromkeys(values))


def _name(value: Any) -> Any:
    """Built-in names in any letter case. Files and `module:function` stay as they are."""
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, str) and not set(value) & set(":./\\"):
        return value.strip().lower().replace("_", "-")
    return value


def _typed(value: Any) -> Any:
    """Text that TOML would read as a number or a boolean, as that."""
    try:
        parsed = tomllib.loads(f"value = {value.lower()}")["value"]
    except AttributeError, tomllib.TOMLDecodeError:
        return value
    return parsed if isinstance(parsed, int | float) else value


def _settings(value: Any) -> Any:
    if isinstance(value, Mapping):
        return value
    pairs = [str(text).partition("=") for text in ([value] if isinstance(value, str) else value)]
    if not all(name and equals for name, equals, _ in pairs):
        raise ValueError("expected NAME=VALUES")
    return {name.strip().replace("-", "_"): values for name, _, values in pairs}


def _unreserved(settings: dict[str, Any]) -> dict[str, Any]:
    for name in (name for name, values in settings.items() if any(v != v for v in values)):
        raise ValueError(f"{name!r} cannot be NaN, which equals nothing and so names no cell")
    for name in settings.keys() & RESERVED:
        raise ValueError(f"{name!r} is one of ucljax's own names")
    return settings


def _shard(value: Any) -> tuple[int, int]:
    parts = value.split("/") if isinstance(value, str) else _items(value)
    if len(parts) == 2:
        index, count = map(_whole, parts)
        if 0 <= index <= count and count >= 1:
            return index % count, count
    raise ValueError("expected I/N, with I from 0 to N-1 or from 1 to N")


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


Grid = Annotated[tuple[Item, ...], BeforeValidator(_items), AfterValidator(_distinct)]
Whole = Annotated[int, BeforeValidator(_whole)]
Real = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_not_boolean)]
Positive = Annotated[Real, Field(gt=0)]
Share = Annotated[Real, Field(ge=0, le=1)]
Seed = Annotated[Whole, Field(ge=0, le=2**53)]
Source = Annotated[str | Callable[..., Any], BeforeValidator(_name)]
Planner = Annotated[Literal["closed-form", "row", "exact"], BeforeValidator(_name)]
Support = Annotated[Literal["unknown", "known"], BeforeValidator(_name)]
Own = Grid[Annotated[Scalar, BeforeValidator(_typed)]]


def _option(group: str, description: str, default: Any = None) -> Any:
    return Field(default, title=group, description=description)


class Axes(pydantic.BaseModel):
    """The options that take lists. The lists span a grid."""

    model_config = pydantic.ConfigDict(frozen=True, defer_build=True)

    states: Grid[Annotated[Whole, Field(ge=1, le=10**6)]] | None = _option("model", "S (8)")
    actions: Grid[Annotated[Whole, Field(ge=1, le=10**5)]] | None = _option("model", "A (4)")
    d: Grid[Annotated[Whole, Field(ge=1, le=10**5)]] | None = _option("model", "features (8)")
    gamma: Grid[Annotated[Real, Field(ge=0, lt=1)]] | None = _option("model", "discount (0.9)")
    separation: Grid[Positive] | None = _option("model", "hard's Delta (half of its limit)")
    bits: Grid[Annotated[Whole, Field(ge=1)]] | None = _option("model", "of a bitstring (100)")
    sources: Grid[Annotated[Whole, Field(ge=1)]] | None = _option("model", "J, of bitstrings (4)")
    particles: Grid[Annotated[Whole, Field(ge=1)]] | None = _option(
        "model", "for each source (one per 250 rounds, and at least 128)"
    )
    misspecification: Grid[Share] | None = _option(
        "model", "the share of mixture's kernel that its features leave out (0)"
    )
    support: Grid[Support] | None = _option(
        "model", "known tells a tabular agent which successors are possible (unknown)"
    )
    agent: Grid[Source] | None = _option(
        "agent", "upac-uclk (default), uclk, uclk-plus, ucrl-vtr, psrl, mbie-eb or module:function"
    )
    radius_scale: Grid[Annotated[Real, Field(ge=0)]] | None = _option(
        "agent", "multiplies the confidence radius (1)"
    )
    delta: Grid[Annotated[Real, Field(gt=0, lt=1)]] | None = _option(
        "agent", "failure probability (0.05)"
    )
    ridge: Grid[Positive] | None = _option("agent", "regulariser (1)")
    planner: Grid[Planner] | None = _option("agent", "closed-form (default), row or exact")
    centred: Grid[bool] | None = _option("agent", "true or false (true)")
    levels: Grid[Annotated[Whole, Field(ge=1, le=1000)]] | None = _option(
        "agent", "size of the stack of levels (40)"
    )
    inheritance: Grid[Share] | None = _option("agent", "share that the next level inherits (0.5)")
    leap: Grid[Share] | None = _option("run", "information per epoch; 0 is round by round (0)")
    set: Annotated[dict[str, Own], BeforeValidator(_settings), AfterValidator(_unreserved)] = (
        _option("agent", "NAME=VALUES for your own agent or family; may be repeated", {})
    )

    @pydantic.model_validator(mode="before")
    @classmethod
    def _tidy_keys(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        tidy = tidy_keys(given, Study.model_fields)
        for name in tidy.keys() - cls.model_fields.keys():
            raise ValueError(f"{name!r} applies to the whole study, so it goes above the cells")
        return tidy

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Self:
        """Validate options, with one plain line for each fault."""
        try:
            return cls.model_validate(options)
        except pydantic.ValidationError as error:
            raise ValueError("\n".join(dict.fromkeys(map(_fault, error.errors())))) from None

    def lists(self) -> dict[str, tuple[Any, ...]]:
        """The values of each option that was given."""
        given = {name: getattr(self, name) for name in Axes.model_fields if name != "set"}
        return {name: values for name, values in given.items() if values is not None} | self.set


class Study(Axes):
    """A grid of cells, and how to run and store each."""

    family: Source
    cell: tuple[Axes, ...] = ()
    instance: Seed | None = _option("model", "give every seed the model of this seed")
    tol: Positive | None = _option("agent", "the planner's tolerance (at most 1e-4)")
    seeds: Annotated[Whole, Field(ge=1)] = _option("run", "how many seeds (256)", 256)
    first_seed: Seed = _option("run", "the first seed (0)", 0)
    rounds: Annotated[Whole, Field(ge=1, le=10**14)] = _option(
        "run", "per seed (1e4), or auto: until the counts have settled", 10**4
    )
    until_settled: bool = False  # rounds = auto; `rounds` is then the decade at hand
    max_rounds: Annotated[Whole, Field(ge=1, le=10**14)] | None = _option(
        "run", "where --rounds auto gives up (1e14 when leaping, else 1e8)"
    )
    epsilon: Annotated[Grid[Positive], Field(max_length=1000)] | None = _option(
        "run", "the gaps to count mistakes at (0.01 to 10 times the reward range)"
    )
    gap: Annotated[Literal["theorem", "policy", "rollout"], BeforeValidator(_name)] = _option(
        "run", "theorem (default); policy: the exact count alone; rollout: more probes", "theorem"
    )
    rollout_forks: Annotated[Whole, Field(ge=2, le=10**6)] | None = _option(
        "run", "forks at each probed round (32)"
    )
    rollout_probes: Annotated[Whole, Field(ge=1, le=1000)] | None = _option(
        "run", "probed rounds from one checkpoint to the next (4)"
    )
    dtype: Annotated[Literal["float64", "float32"], BeforeValidator(_name)] = _option(
        "run", "float64 or float32 (float64)", "float64"
    )
    device: Annotated[Literal["auto", "cpu", "gpu"], BeforeValidator(_name)] = _option(
        "run", "cpu, gpu, or auto (default): a GPU only for the jobs that suit it", "auto"
    )
    out: Path | None = _option("output", "a folder to store, resume or extend results in")
    carries: bool = _option("output", "false saves disk, but more rounds then replay (true)", True)
    shard: Annotated[tuple[int, int], BeforeValidator(_shard)] | None = _option(
        "output", "I/N: run share I of N into the same --out"
    )
    ray: str | None = _option("output", "the address of a Ray cluster to run on")

    @property
    def seed_range(self) -> range:
        """The study's seeds."""
        return range(self.first_seed, self.first_seed + self.seeds)

    def grids(self) -> list[dict[str, tuple[Any, ...]]]:
        """The products that make up the study: one, or one for each listed cell."""
        return [self.lists() | cell.lists() for cell in self.cell] or [self.lists()]

    @pydantic.model_validator(mode="before")
    @classmethod
    def _auto_rounds(cls, given: Any) -> Any:
        given = tidy_keys(given, Study.model_fields)
        rounds = given.get("rounds")
        if isinstance(rounds, str) and _name(rounds) == "auto":
            return given | {"rounds": 10**4, "until_settled": True}
        return given

    @pydantic.model_validator(mode="after")
    def _check_whole(self) -> Self:
        cells = sum(math.prod(map(len, grid.values())) for grid in self.grids())
        if cells > MAX_CELLS:
            raise ValueError(f"the grid has {cells:,} cells; the limit is {MAX_CELLS:,}")
        if cells * self.seeds > MAX_RUNS:
            raise ValueError(
                f"{cells:,} cells of {self.seeds:,} seeds make {cells * self.seeds:,} runs; "
                f"the limit is {MAX_RUNS:,}"
            )
        if self.gap != "rollout" and (self.rollout_forks or self.rollout_probes):
            raise ValueError("rollout-forks and rollout-probes need gap = rollout")
        if self.max_rounds and not self.until_settled:
            raise ValueError("max-rounds needs rounds = auto")
        if self.shard and self.until_settled:
            raise ValueError("a shard sees too few seeds for rounds = auto; give a number")
        if self.ray and self.device != "auto":
            raise ValueError("device cannot be chosen with ray, which uses the cluster's GPUs")
        if self.shard and not self.out:
            raise ValueError("shard needs out, the store that all shards write to")
        return self


RESERVED = {*Study.model_fields, "seed", "round", "level", "pad_to", *MEASUREMENTS} - SHARED


def _fault(error: Mapping[str, Any]) -> str:
    place = error["loc"]
    message = error["msg"].removeprefix("Value error, ").replace("Input should", "must")
    if place[:1] == ("cell",) and len(place) > 1:
        prefix, place = f"cell {place[1] + 1}: ", place[2:]
    else:
        prefix = ""
    if not place:
        return prefix + message
    given = "" if error["type"] == "missing" else f", got {error['input']!r:.60}"
    return f"{prefix}{place[0].replace('_', '-')}: {message}{given}"


def overridden(options: Mapping[str, Any], overrides: Mapping[str, Any]) -> Study:
    """A file's study under a command's options, which win in every cell, name by name."""
    overrides = tidy_keys(overrides, Study.model_fields)
    given = Axes.parse({name: v for name, v in overrides.items() if name in Axes.model_fields})
    below = Axes.parse({"set": options.get("set", {})}).set
    if "rounds" in overrides:  # a file's limit goes with its `auto`
        options = {name: value for name, value in options.items() if name != "max_rounds"}
    study = Study.parse({**options, **overrides, "set": below | given.set})
    wins = {name: values for name, values in given.lists().items() if name not in given.set}
    cells = [cell.model_copy(update=wins | {"set": cell.set | given.set}) for cell in study.cell]
    return Study.parse(dict(study) | {"cell": cells})


def names_a_file(family: str) -> bool:
    """Whether a family has a suffix or a folder, and is neither `gym:ID` nor `module:function`."""
    if re.search(r"\.(npz|mat|csv|tsv|txt)$", family, re.IGNORECASE):
        return True
    return not re.fullmatch(r"(?i:gym):.*|[^/\\]*:[^/\\]*|[^./\\]*", family)


def options_of(source: Any, known: Collection[str]) -> dict[str, Any]:
    """The options in a study file, or just the family if `source` is anything else."""
    if not isinstance(source, str | Path) or Path(source).suffix.lower() != ".toml":
        return {"family": source}
    path = Path(source)
    try:
        options = tidy_keys(tomllib.loads(path.read_text(encoding="utf-8-sig")), known)
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (OSError, ValueError) as error:
        raise ValueError(f"{path}: {getattr(error, 'strerror', error)}") from None
    # Paths start from the file's folder, so that the study runs from anywhere.
    if isinstance(options.get("out"), str):
        options["out"] = path.parent / Path(options["out"]).expanduser()
    if isinstance(options.get("family"), str) and names_a_file(options["family"]):
        options["family"] = path.parent / Path(options["family"]).expanduser()
    return options
