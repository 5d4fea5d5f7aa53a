import gc
import os

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

# Most tests play a few rounds of a large program, so LLVM's optimiser would cost more than it
# saves. Sweeps set their own level, and so does `helpers.batch`.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_rank_promotion", "raise")
gc.set_threshold(200_000)  # tracing makes many objects, and little garbage

# Further cases of what has a quicker test. Each compiles for 10 to 40 s.
# So do the cases in test_lockstep.py, of which those of UPAC-UCLK stay.
LONG = (
    "test_a_carry_that_does_not_fit_is_replayed_whole[version-0.05]",
    "test_all_devices_are_used_and_agree",
    "test_every_agent_agrees[upac-uclk-0.1]",
    "test_gaps_are_those_of_the_listed_model",
    "test_leaps_close_to_round_by_round[uclk-plus]",
    "test_the_integration_error_bounds_that_of_the_gaps",
    "test_the_tutorial",
    "test_a_run_stopped_midway_goes_on_exactly[15]",
    "test_agrees_with_numpy_past_the_unrolled_sizes[140]",
    "test_agrees_with_the_compiled_loop[2-4-3-0.8-0.2]",
    "test_bias_is_within_its_bound[0.1-hard]",
    "test_bias_is_within_its_bound[1.0-hard]",
    "test_blocks_equal_dense_storage[options1]",
    "test_leaps_close_to_round_by_round[uclk]",
    "test_leaps_close_to_round_by_round[ucrl-vtr]",
    "test_no_plan_is_left_unconverged[sixarms]",
    "test_nothing_to_learn_gives_no_mistakes[sizes2]",
    "test_one_level_is_ucrl_vtr[0]",
    "test_padding_changes_no_result[False]",
    "test_sparse_equals_dense[0.1]",
    "test_ten_to_the_14_rounds_stay_exact_and_covered[hard]",
)


def pytest_itemcollected(item):
    if item.name in LONG or (item.path.name == "test_lockstep.py" and "upac-uclk" not in item.name):
        item.add_marker("long")


@pytest.fixture(scope="session", autouse=True)
def shared_program_cache(tmp_path_factory):
    """One cache of compiled programs for all workers and subprocesses of this test run."""
    root = tmp_path_factory.getbasetemp()
    folder = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "programs"
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    compilation_cache.reset_cache()
