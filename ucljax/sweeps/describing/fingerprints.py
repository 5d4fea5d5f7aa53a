"""Digests of a user's own functions, so that a store notices when one has changed."""

import functools
import hashlib
import inspect
import re
import sysconfig
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import joblib

_LIBRARIES = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
_LIBRARIES += [str(Path(__file__).parents[2])]


def fingerprint(function: Any) -> str:
    """A digest of a function's source, and of the user's code and values that it refers to."""
    package = str(getattr(getattr(function, "func", function), "__module__", "")).partition(".")[0]
    # The first half is format 1's whole, which left out special methods.
    halves = (repr(_Reader(package, special).read(function)).encode() for special in (False, True))
    return "".join(hashlib.sha256(half).hexdigest()[:16] for half in halves)


def is_library_file(file: str) -> bool:
    """Whether a file is part of Python, of an installed package or of ucljax."""
    return any(Path(file).is_relative_to(root) for root in _LIBRARIES)


class _Reader:
    def __init__(self, package: str, special: bool) -> None:
        self.own = {"__main__", package} - {"ucljax"}  # the user's, even where it is installed
        self.special = special
        self.seen: dict[int, Any] = {}

    def is_library(self, value: Any) -> bool:
        module = inspect.getmodule(value)
        if module is None or module.__name__.partition(".")[0] in self.own:
            return False
        file = getattr(module, "__file__", None)
        return file is None or is_library_file(file)

    def read(self, value: Any) -> Any:
        if value is None or isinstance(value, str | bytes | int | float):
            return value
        if id(value) in self.seen:
            return "seen"
        self.seen[id(value)] = value
        if isinstance(value, dict):
            return [(self.read(key), self.read(part)) for key, part in value.items()]
        if isinstance(value, set | frozenset):
            return sorted(repr(self.read(part)) for part in value)
        if isinstance(value, list | tuple):
            return [self.read(part) for part in value]
        if isinstance(value, functools.partial):
            return self.read([value.func, value.args, value.keywords])
        if inspect.ismodule(value) or inspect.isclass(value) or inspect.isfunction(value):
            return value.__name__ if self.is_library(value) else self.read_code(value)
        holders = ("__wrapped__", "__func__", "__self__", "fget", "func")
        if inner := [getattr(value, name) for name in holders if hasattr(value, name)]:
            return self.read(inner)
        if not self.is_library(type(value)):
            return self.read([type(value), getattr(value, "__dict__", {})])
        if hasattr(value, "__array__") and "key" not in str(getattr(value, "dtype", "")):
            return joblib.hash(value.__array__())
        return re.sub(r" at 0x\w+", "", repr(value), flags=re.IGNORECASE)

    def read_code(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            names = sorted(_names(value.__code__) & value.__globals__.keys())
            closure = [cell.cell_contents for cell in value.__closure__ or ()]
            referred = [value.__globals__[name] for name in names]
            return _text(value), self.read(
                [referred, closure, value.__defaults__, value.__kwdefaults__]
            )
        # The function behind lazy annotations closes over a cache that fills when they are read.
        members = [(k, v) for k, v in vars(value).items() if not k.startswith("__annotate")]
        kept = {k: v for k, v in members if not k.startswith("__") or k in ("__call__", "__init__")}
        kept |= {k: v for k, v in members if self.special and inspect.isfunction(v)}
        return self.read([getattr(value, "__bases__", ()), kept])


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(c) for c in code.co_consts if inspect.iscode(c)))


def _text(function: FunctionType) -> Any:
    try:
        return inspect.getsource(function)
    except OSError:  # typed at a prompt, or generated
        return _compiled(function.__code__)


def _compiled(code: CodeType) -> Any:
    constants = [_compiled(c) if inspect.iscode(c) else c for c in code.co_consts]
    return code.co_code, code.co_names, constants
