"""The rounds at which a run is measured."""

import functools
import itertools


@functools.lru_cache(maxsize=256)
def checkpoints(rounds: int) -> tuple[int, ...]:
    """The distinct values of round(10^(k/8)) below `rounds`, and `rounds` itself."""
    rungs = (round(10 ** (k / 8)) for k in itertools.count())
    return tuple(sorted({*itertools.takewhile(lambda rung: rung < rounds, rungs), rounds}))


def is_rung(round_: int) -> bool:
    """Whether longer runs have a checkpoint at this round too."""
    return round_ in checkpoints(round_ + 1)
