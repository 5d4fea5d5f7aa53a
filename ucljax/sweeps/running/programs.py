"""A sweep's jitted programs. Once traced they can be kept, for later commands to read.

JAX's own cache spares the compiler, but finds a program only by tracing it.
"""

import contextlib
import dataclasses
import functools
import importlib.metadata
import pickle
import zlib
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any

import jax
import joblib

from ucljax.core.forms import in_lockstep
from ucljax.sweeps.running.devices import current_device
from ucljax.sweeps.storing.store import replacing

CPU_OPTIONS = {
    "xla_backend_optimization_level": 1,  # the loops are short, and unrolled by hand
    "xla_cpu_prefer_vector_width": 512,
    # With YNNPACK's sums, memory grows by a megabyte a sweep until the call ends.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_DOT",
}

_folders: list[Path] = []
_at_hand: dict[Hashable, Any] = {}


@contextlib.contextmanager
def kept_in(folder: Path) -> Iterator[None]:
    """Keep the CPU's programs in a folder. Only changes to ucljax's own code are noticed."""
    _folders.append(folder)
    try:
        yield
    finally:
        _folders.pop()
        _at_hand.clear()


@functools.cache
def _own_code() -> str:
    """A digest of ucljax's source, and of the versions of the libraries that it traces."""
    source = map(Path.read_bytes, sorted(Path(__file__).parents[2].rglob("*.py")))
    return joblib.hash([*source, *map(importlib.metadata.version, ("jax", "jaxlib", "optax"))])


def _path(*key: Hashable) -> Path | None:
    """Where what depends on `key` is kept, if it is."""
    if not _folders or in_lockstep():
        return None
    name = joblib.hash((key, _own_code(), repr(jax.config.values)))
    return _folders[-1] / f"traced-{name}"


def _kept(path: Path, make: Callable[[], Any]) -> Any:
    with contextlib.suppress(OSError, zlib.error):
        return pickle.loads(zlib.decompress(path.read_bytes()))
    value = make()
    with contextlib.suppress(OSError), replacing(path) as scratch:
        scratch.write_bytes(zlib.compress(pickle.dumps(value)))
    return value


def _signature(args: Any) -> Hashable:
    leaves, tree = jax.tree.flatten(args)
    arrays = (leaf if hasattr(leaf, "shape") else jax.typeof(leaf) for leaf in leaves)
    return tree, tuple((a.shape, a.dtype, getattr(a, "weak_type", False)) for a in arrays)


@dataclasses.dataclass(frozen=True)
class Program:
    """A function of pytrees, to be compiled for the current device and form."""

    function: Callable[..., Any]
    donated: tuple[int, ...] = ()

    def __call__(self, *args: Any) -> Any:
        return self._jitted(args)(*args)

    def lowered(self, *args: Any) -> jax.stages.Lowered:
        """The program for arguments of these shapes, ready to compile."""
        return self._jitted(args).lower(*args)

    def shapes(self, *args: Any) -> Any:
        """Those of the result."""
        trace = functools.partial(jax.eval_shape, self.function, *args)
        path = _path("shapes", self, _signature(args))
        return _kept(path, trace) if path else trace()

    def _jitted(self, args: Any) -> Any:
        if not _folders:
            return _traced_anew(self, in_lockstep())
        key = self, _signature(args), jax.default_device.value
        if key not in _at_hand:
            path = _path(*key[:2])
            _at_hand[key] = self._read(path, args) if path else _traced_anew(self, in_lockstep())
        return _at_hand[key]

    def _read(self, path: Path, args: Any) -> Any:
        def traced() -> jax.export.Exported:
            exported = jax.export.export(jax.jit(self.function))(*args)
            return dataclasses.replace(exported, _get_vjp=None)  # which cannot be pickled

        # Its results are tied to a device. Untied arguments would be compiled for a second time.
        return jax.jit(
            _kept(path, traced).call,
            in_shardings=jax.sharding.make_single_device_sharding(current_device()),
            donate_argnums=self.donated,
            compiler_options=CPU_OPTIONS,
        )


@functools.cache
def _traced_anew(program: Program, lockstep: bool) -> Any:
    options = {} if lockstep else CPU_OPTIONS
    return jax.jit(program.function, donate_argnums=program.donated, compiler_options=options)
