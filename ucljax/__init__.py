"""UPAC-UCLK, the uniform-PAC algorithm for discounted linear kernel MDPs, in JAX."""

import sys

import lazy_loader

# The names are listed in __init__.pyi and load on first use, which keeps `ucljax --help` quick.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__version__ = "0.3.0"

if "jax" in sys.modules:
    # This adds to the key of JAX's caches. Inside a caller's `jit`, that would compile it twice.
    from ucljax.core import forms as _forms  # noqa: F401
