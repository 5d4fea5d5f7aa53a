"""The two forms of a program over seeds, and the choice between them by device.

Native: seed after seed, each as one compiled function with real branches. For CPUs.
Lockstep: all seeds at once, computing both sides of a branch. For accelerators.
"""

import functools
from collections.abc import Callable
from typing import Any, cast

import jax
from jax import lax

from ucljax.core.fusion import in_sequence
from ucljax.core.sharding import by_device, local

NATIVE, LOCKSTEP = "native", "lockstep"
form = jax.make_user_context(None)  # `with form(LOCKSTEP):` fixes it; None follows the device


def in_lockstep() -> bool:
    """Whether the lockstep form is being traced."""
    return form.value == LOCKSTEP


def seed_kernel[Kernel: Callable[..., Any]](
    function: Kernel, native: Callable[..., Any] = in_sequence
) -> Kernel:
    """Jit a one-seed function of pytrees, in the form for the device that it is compiled for.

    Its keyword arguments are static.
    """

    @functools.cache
    def compiled(chosen: str | None, **static: Any) -> Callable[..., Any]:
        if chosen is None:
            cpu, other = compiled(NATIVE, **static), compiled(LOCKSTEP, **static)
            either = by_device(lambda *args: lax.platform_dependent(*args, cpu=cpu, default=other))
            call = jax.custom_jvp(either)
            call.defjvp(functools.partial(jax.jvp, other))  # a `custom_vmap` has no reverse mode
            return jax.jit(local(call))

        @functools.wraps(function)
        def bound(*args: Any) -> Any:
            with form(chosen):
                return function(*args, **static)

        return jax.jit(native(bound) if chosen == NATIVE else bound)

    @functools.wraps(function)
    def kernel(*args: Any, **static: Any) -> Any:
        return compiled(form.value, **static)(*args)

    return cast(Kernel, kernel)
