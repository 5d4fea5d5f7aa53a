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

# Tests, or single cases, that compile a program of their own for 10 to 40 s.
# So do the cases in test_lockstep.py, of which one stays.
LONG = (
    "test_a_carry_that_does_not_fit_is_replayed_whole[version-0.05]",
    "test_a_family_that_computes_on_the_host",
    "test_a_gpu_that_jax_cannot_use_is_named_and_the_driver_keeps_its_handler",
    "test_a_healthy_run_passes_debug_nans_and_the_strict_flags",
    "test_a_killed_worker_changes_no_result",
    "test_a_large_carry_moves_in_place_to_the_same_results",
    "test_a_large_run_takes_only_possible_steps_and_measures_their_gaps",
    "test_a_run_is_one_operation[0.1-closed-form]",
    "test_a_run_stopped_midway_goes_on_exactly[15]",
    "test_a_seed_does_not_depend_on_its_batch",
    "test_a_store_begun_on_a_cpu_fills_a_gpu",
    "test_a_store_begun_on_a_large_gpu_fits_a_small_one",
    "test_a_store_keeps_its_particles_and_names_the_error",
    "test_a_sweep_gives_the_distance",
    "test_a_sweep_probes_the_policy_run_and_extends",
    "test_a_tiny_leap_is_the_round_by_round_run",
    "test_a_truncated_cache_is_mended_and_any_encoding_gets_the_table",
    "test_agrees_with_numpy_past_the_unrolled_sizes",
    "test_agrees_with_the_compiled_loop[2-4-3-0.8-0.2]",
    "test_agrees_with_the_compiled_loop[4-3-4-0.97-0.03]",
    "test_all_devices_are_used_and_agree",
    "test_an_agent_stays_optimistic_and_skips_no_level_that_matters",
    "test_an_epoch_walks_on_out_of_idle_states_within_its_limits",
    "test_an_own_model_in_a_callers_loop",
    "test_auto_leaps_until_counts_settle_and_resumes",
    "test_awkward_features_are_learnt",
    "test_bad_traced_numbers_make_no_ordinary_result",
    "test_bias_is_within_its_bound",
    "test_blocks_equal_dense_storage",
    "test_check_and_run_point_out_traps",
    "test_covers_at_the_full_radius_and_not_at_none[psrl]",
    "test_covers_at_the_full_radius_and_not_at_none[uclk-plus]",
    "test_covers_at_the_full_radius_and_not_at_none[ucrl-vtr]",
    "test_empty_sets_are_counted",
    "test_every_state_as_a_particle_is_the_listed_model",
    "test_float32_agrees_with_float64",
    "test_float32_runs",
    "test_gaps_are_those_of_the_listed_model",
    "test_is_the_count_of_the_definition_with_intervals_that_cover",
    "test_it_is_the_attribute_that_makes_it_so",
    "test_leaps_close_to_round_by_round",
    "test_learns[psrl]",
    "test_learns[uclk-plus]",
    "test_learns[ucrl-vtr]",
    "test_no_plan_is_left_unconverged",
    "test_nothing_to_learn_gives_no_mistakes",
    "test_one_level_is_ucrl_vtr",
    "test_own_agent",
    "test_own_family_and_agent_and_their_changes",
    "test_padded_cells_equal_unpadded_ones",
    "test_padding_changes_no_result",
    "test_partials_of_one_function_are_different_agents",
    "test_probes_add_nothing_once_learning_has_stopped",
    "test_programs_are_cached_privately",
    "test_results_do_not_depend_on_how_checkpoints_share_calls",
    "test_results_do_not_depend_on_the_width_of_chunks",
    "test_running_a_file_and_changing_it",
    "test_running_a_table",
    "test_runs_stay_on_the_device",
    "test_simulate_on_a_padded_model_equals_a_sweep",
    "test_stacking_tables_with_different_actions",
    "test_ten_to_the_14_rounds_stay_exact_and_covered",
    "test_the_bias_of_walked_epochs_is_within_the_same_bound",
    "test_the_command_names_the_noise",
    "test_the_envelope_of_an_independent_prototype",
    "test_the_integration_error_bounds_that_of_the_gaps",
    "test_the_screen_equals_the_closed_form",
    "test_the_tutorial",
    "test_they_reach_the_solution_of_plain_sweeps_in_far_fewer",
    "test_values_in_the_users_units",
)

# Their sweeps share no program with other tests, and compile for far longer than they run.
BRIEF_SWEEPS = (
    "test_a_family_that_computes_on_the_host",
    "test_a_large_carry_moves_in_place_to_the_same_results",
    "test_a_state_that_nothing_leads_to_keeps_counts_open",
    "test_a_sweep_gives_the_distance",
    "test_an_agent_with_features_sweeps_leaps_and_covers",
    "test_empty_sets_are_counted",
    "test_no_settled_count_grows",
    "test_own_agent",
    "test_padded_cells_equal_unpadded_ones",
    "test_running_a_file_and_changing_it",
    "test_running_a_table",
)


def pytest_itemcollected(item):
    lockstep = item.path.name == "test_lockstep.py" and "upac-uclk" not in item.name
    if lockstep or item.name in LONG or item.name.partition("[")[0] in LONG:
        item.add_marker("long")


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


@pytest.fixture(autouse=True)
def brief_sweeps(request, monkeypatch):
    if UNOPTIMISED and request.node.name.partition("[")[0] in BRIEF_SWEEPS:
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
