"""Families and agents by name, and fingerprints that notice when a user's own has changed."""

import dataclasses
import functools
import hashlib
import inspect
import pkgutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import joblib

from ucljax import envs
from ucljax.agents.upac import upac_uclk
from ucljax.sweeps.study import nearest

FAMILIES: dict[str, Callable[..., Any]] = {"mixture": envs.mixture, "hard": envs.hard}
AGENTS: dict[str, Callable[..., Any]] = {"upac-uclk": upac_uclk}


@dataclasses.dataclass(frozen=True)
class Source:
    """A function that makes models or agents."""

    name: str
    function: Callable[..., Any]
    fingerprint: str | None = None  # None for a built-in one
    importable: bool = False  # given as module:function, so each process imports its own

    @functools.cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        """The parameters that options can fill."""
        parameters = inspect.signature(self.function).parameters
        return {
            n: p for n, p in parameters.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        }

    def taken(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Those of `options` that the function takes."""
        return {k: v for k, v in options.items() if k in self.parameters and v is not None}


def family_of(spec: str | Callable[..., Any]) -> Source:
    """A built-in family, or a user's function from a key and numbers to a model."""
    return _resolve(spec, "family", FAMILIES)


def agent_of(spec: str | Callable[..., Any]) -> Source:
    """A built-in agent, or a user's function from numbers to an agent."""
    return _resolve(spec, "agent", AGENTS)


def _resolve(spec: Any, kind: str, built_in: Mapping[str, Callable[..., Any]]) -> Source:
    for name, function in built_in.items():
        if spec in (name, function):
            return Source(name, function)
    if callable(spec):
        inner = getattr(spec, "func", spec)
        name = f"{inner.__module__}:{getattr(inner, '__qualname__', type(inner).__name__)}"
        return Source(name, spec, fingerprint(spec))
    if ":" not in spec:
        raise ValueError(
            f"unknown {kind} {spec!r}; did you mean {nearest(spec, built_in)!r}? "
            f"Choose from {', '.join(built_in)} or module:function"
        )
    try:
        function = pkgutil.resolve_name(spec)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise ValueError(f"cannot import the {kind} {spec!r}: {error}") from None
    if not callable(function):
        raise ValueError(f"the {kind} {spec!r} is not a function")
    return Source(spec, function, fingerprint(function), importable=True)


def fingerprint(function: Any) -> str:
    """A digest of a function's source, and of the user's code and values that it refers to."""
    return hashlib.sha256(repr(_ingredients(function, set())).encode()).hexdigest()[:16]


def _is_library(value: Any) -> bool:
    module = inspect.getmodule(value)
    name, file = getattr(module, "__name__", "__main__"), getattr(module, "__file__", None)
    if name == "__main__":
        return False
    roots = (
        Path(inspect.__file__).parent,
        Path(joblib.__file__).parents[1],
        Path(__file__).parents[1],
    )
    return file is None or any(Path(file).is_relative_to(root) for root in roots)


def _ingredients(value: Any, seen: set[int]) -> Any:
    if isinstance(value, functools.partial):
        return _ingredients([value.func, value.args, value.keywords], seen)
    if isinstance(value, list | tuple | dict):
        parts = value.items() if isinstance(value, dict) else enumerate(value)
        return [(key, _ingredients(part, seen)) for key, part in parts]
    if callable(value):
        value = inspect.unwrap(value)
    if not (inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value)):
        if _is_library(type(value)):
            return joblib.hash(
                value.__array__() if hasattr(value, "__array__") else repr(value).split(" at 0x")[0]
            )
        return _ingredients([type(value), getattr(value, "__dict__", {})], seen)
    # The function at the root is the user's own, even if it is installed as a package.
    if id(value) in seen or (seen and _is_library(value)):
        return value.__name__
    seen.add(id(value))
    if inspect.ismodule(value):
        return inspect.getsource(value)
    if inspect.isclass(value):
        members = {k: v for k, v in vars(value).items() if not k.startswith("_") or k == "__call__"}
        return _ingredients([value.__bases__, members], seen)
    code = value.__code__
    names = sorted(_names(code) & value.__globals__.keys())
    referred = [value.__globals__[name] for name in names]
    closure = [cell.cell_contents for cell in value.__closure__ or ()]
    return _text(value), _ingredients(
        [referred, closure, value.__defaults__, value.__kwdefaults__], seen
    )


def _names(code: Any) -> set[str]:
    return set(code.co_names).union(*(_names(c) for c in code.co_consts if inspect.iscode(c)))


def _text(function: Any) -> Any:
    try:
        return inspect.getsource(function)
    except OSError:  # typed at a prompt
        return _compiled(function.__code__)


def _compiled(code: Any) -> Any:
    constants = [_compiled(c) if inspect.iscode(c) else c for c in code.co_consts]
    return code.co_code, code.co_names, constants
