"""The rounds at which a run is measured."""

import functools
import itertools


def rungs(rounds: int, density: int = 1) -> tuple[int, ...]:
    """The distinct values of round(10^(k/(8·density))) below `rounds`, and `rounds` itself."""
    ladder = (round(10 ** (k / (8 * density))) for k in itertools.count())
    return tuple(sorted({*itertools.takewhile(lambda rung: rung < rounds, ladder), rounds}))


@functools.lru_cache(maxsize=256)
def checkpoints(rounds: int) -> tuple[int, ...]:
    """The rounds at which a run of this length is measured."""
    return rungs(rounds)


def is_rung(round_: int) -> bool:
    """Whether longer runs have a checkpoint at this round too."""
    return round_ in checkpoints(round_ + 1)
