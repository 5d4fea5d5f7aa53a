"""A CPU's speed rests on XLA compiling the whole loop of ticks to one function."""

import re

import jax
import pytest

import ucljax
from tests.helpers import KEY, long, small
from ucljax.core import forms, fusion
from ucljax.core.arrays import put
from ucljax.simulation.loop import play_until

pytestmark = pytest.mark.filterwarnings("ignore:builtin type event_stats")


def dispatched(call, folder):
    """The operations other than copies that XLA's runtime runs in a call, by its own profiler."""
    jax.block_until_ready(call())
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with jax.profiler.trace(folder, profiler_options=options):
        jax.block_until_ready(call())
    (path,) = folder.rglob("*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(path)).planes
    events = (event for plane in planes for line in plane.lines for event in line.events)
    return [e.name for e in events if "hlo_op" in dict(e.stats) and not e.name.startswith("copy")]


@pytest.mark.parametrize(
    ("leap", "planner"), [(0, "closed-form"), long(0.1, "closed-form"), (0, "row"), (0, "exact")]
)
def test_a_run_is_one_operation(leap, planner, tmp_path):
    carry = ucljax.start(KEY, small(), ucljax.upac_uclk(0.05, planner=planner), leap=leap)
    assert len(dispatched(lambda: ucljax.advance(carry, 20), tmp_path)) == 1


@pytest.mark.long
@pytest.mark.parametrize("attribute", ["xla_cpu_small_call", "one_that_xla_ignores"])
def test_it_is_the_attribute_that_makes_it_so(attribute, monkeypatch, tmp_path):
    tag = fusion.set_xla_metadata

    def renamed(value, xla_cpu_small_call, **others):
        return tag(value, **{attribute: xla_cpu_small_call}, **others)

    carry = ucljax.start(KEY, small(), ucljax.upac_uclk(0.05))
    monkeypatch.setattr(fusion, "set_xla_metadata", renamed)
    play = forms.seed_kernel(lambda carry, until: play_until(*carry, until).progress)
    operations = dispatched(lambda: play(carry, 20), tmp_path)
    assert (len(operations) == 1) == (attribute == "xla_cpu_small_call"), operations


@pytest.mark.long
def test_a_run_with_a_large_stack_is_one_operation(tmp_path):
    carry = ucljax.start(KEY, ucljax.envs.mixture(KEY, 2, 2, 64), ucljax.upac_uclk(0.05))
    assert len(dispatched(lambda: ucljax.advance(carry, 20), tmp_path)) == 1


@pytest.mark.long
def test_a_large_stack_is_updated_alike_in_a_batch():
    task, agent = ucljax.envs.mixture(KEY, 2, 2, 32).task, ucljax.upac_uclk(0.05)
    state = agent.init(KEY, task)
    assert state.levels.factor.nbytes > fusion.HEAVY

    def rounds(action):
        def update(t, state):
            return agent.update(state, task, t % 2, action, t // 2 % 2)[0]

        return jax.lax.fori_loop(0, 12, update, state).levels.factor

    batch = jax.jit(jax.vmap(rounds))(jax.numpy.arange(2))
    assert jax.numpy.allclose(batch[1], jax.jit(rounds)(1), rtol=1e-9)
    assert not jax.numpy.allclose(batch[0], batch[1])


def test_a_batch_of_one_moves_a_large_state_in_place():
    def grown(table):
        return jax.lax.fori_loop(0, 3, lambda step, table: put(table, step, table[0] + 1), table)

    moved = jax.jit(jax.vmap(forms.seed_kernel(grown)), donate_argnums=0)
    memory = moved.lower(jax.numpy.ones((1, 2**22))).compile().memory_analysis()
    assert memory.temp_size_in_bytes < memory.output_size_in_bytes / 2


@pytest.mark.long
def test_a_step_of_many_seeds_is_one_operation_and_copies_no_stack(tmp_path):
    task, agent = small().task, ucljax.upac_uclk(0.05)
    states = jax.tree.map(lambda leaf: jax.numpy.stack([leaf] * 500), agent.init(KEY, task))

    def rounds(state):
        return jax.lax.fori_loop(0, 4, lambda t, s: agent.update(s, task, t, 0, 1)[0], state)

    compiled = jax.jit(jax.vmap(rounds), donate_argnums=0).lower(states).compile()
    assert not re.search(r"f64\[500,40,3,3,1\]\S* copy", compiled.as_text())
    fresh = [jax.tree.map(jax.numpy.copy, states) for _ in range(2)]
    assert len(dispatched(lambda: compiled(fresh.pop()), tmp_path)) < 100
