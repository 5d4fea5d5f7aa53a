"""Model families, and models from arrays, files and Gymnasium."""

from ucljax.envs.arrays import from_features
from ucljax.envs.bitstrings import bitstrings
from ucljax.envs.classics import riverswim, sixarms
from ucljax.envs.families import hard, mixture
from ucljax.envs.files import from_file
from ucljax.envs.grid import gridworld
from ucljax.envs.gym import from_gymnasium
from ucljax.envs.sampler import from_sampler
from ucljax.envs.tabular import from_tabular

__all__ = [
    "bitstrings",
    "from_features",
    "from_file",
    "from_gymnasium",
    "from_sampler",
    "from_tabular",
    "gridworld",
    "hard",
    "mixture",
    "riverswim",
    "sixarms",
]
