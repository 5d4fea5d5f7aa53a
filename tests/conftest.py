import contextlib
import dataclasses
import functools
import gc
import os
from unittest import mock

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

from ucljax.sweeps.running import layout, programs

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # workers and subprocesses share a GPU

# Most tests play a few rounds of a large program, so LLVM's optimiser would cost more than it
# saves. Sweeps set their own level, and so does `helpers.batch`. A GPU is checked as it is used.
UNOPTIMISED = jax.default_backend() == "cpu"
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(int(UNOPTIMISED))
jax.config.update("jax_disable_most_optimizations", UNOPTIMISED)
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_rank_promotion", "raise")
gc.set_threshold(200_000)  # tracing makes many objects, and little garbage


def pytest_runtest_logfinish():
    # JAX's caches grow to gigabytes, which every full collection would otherwise go through.
    gc.collect()
    gc.freeze()


@pytest.fixture
def optimised():
    """XLA's default optimisations, for a test that runs for longer than it compiles."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", UNOPTIMISED)


@functools.cache
def _unoptimised(program, lockstep):
    options = programs.CPU_OPTIONS | {"xla_backend_optimization_level": 0}
    return jax.jit(program.function, donate_argnums=program.donated, compiler_options=options)


@pytest.fixture
def brief_sweeps(monkeypatch):
    """For sweeps that share no program with other tests, and compile for longer than they run."""
    if UNOPTIMISED:
        monkeypatch.setattr(programs, "_traced_anew", _unoptimised)


@pytest.fixture(scope="session", autouse=True)
def programs_at_hand():
    """Commands in this process share its jitted programs. Subprocesses keep theirs on disk."""
    with mock.patch.object(programs, "kept_in", contextlib.nullcontext):
        yield


@pytest.fixture(scope="session", autouse=True)
def shared_widths():
    """Small sweeps on a CPU get idle lanes, so that those with unequal seeds share a program."""
    fitted = layout.fitted

    def widened(chunks, size, workers, hardware):
        least = 16 if size.memory <= 2**20 else 1
        chunks = [dataclasses.replace(chunk, width=max(chunk.width, least)) for chunk in chunks]
        return fitted(chunks, size, workers, hardware)

    with mock.patch.object(layout, "fitted", widened):
        yield


@pytest.fixture(scope="session", autouse=True)
def shared_program_cache(tmp_path_factory):
    """One cache of compiled programs for all workers and subprocesses, unless one is given."""
    root = tmp_path_factory.getbasetemp()
    folder = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "programs"
    folder = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(folder))
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    compilation_cache.reset_cache()
