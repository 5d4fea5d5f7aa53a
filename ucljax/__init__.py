"""UPAC-UCLK, the uniform-PAC algorithm for discounted linear kernel MDPs, in JAX."""

import lazy_loader

# The names are listed in __init__.pyi and load on first use, which keeps `ucljax --help` quick.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__version__ = "0.3.0"
