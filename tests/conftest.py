import gc
import os

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_rank_promotion", "raise")
gc.set_threshold(200_000)  # tracing makes many objects, and little garbage

# These check the numbers, or simulate at length, so they get the machine code that users get.
OPTIMISED = {
    "agent",
    "examples",
    "leaping",
    "planners",
    "rivals",
    "rollouts",
    "samplers",
    "simulate",
}


@pytest.fixture(scope="session", autouse=True)
def shared_program_cache(tmp_path_factory):
    """One cache of compiled programs for all workers and subprocesses of this test run."""
    root = tmp_path_factory.getbasetemp()
    folder = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "programs"
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    compilation_cache.reset_cache()


@pytest.fixture(scope="module", autouse=True)
def compile_effort(request):
    """Elsewhere, compiling takes most of the time, and half as long without LLVM's optimiser."""
    quick = request.path.stem.removeprefix("test_") not in OPTIMISED
    # The level changes nothing on a CPU, but keeps the two kinds apart in jit's cache.
    level = "O0" if quick else "UNKNOWN"
    for name, value in {"disable_most_optimizations": quick, "optimization_level": level}.items():
        jax.config.update(f"jax_{name}", value)
        os.environ[f"JAX_{name.upper()}"] = str(value)
