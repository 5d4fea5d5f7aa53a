"""Model families."""

from ucljax.envs.families import hard, mixture

__all__ = ["hard", "mixture"]
