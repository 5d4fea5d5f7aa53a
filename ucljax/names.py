"""Names as people type them."""

import difflib
from collections.abc import Collection, Mapping
from typing import Any


def nearest(word: str, choices: Collection[str]) -> str:
    """The choice that a misspelt word most resembles."""
    return difflib.get_close_matches(word, choices, n=1, cutoff=0)[0]


def tidy_keys(
    given: Mapping[str, Any], known: Collection[str], kind: str = "option"
) -> dict[str, Any]:
    """Keys in any letter case and with - or _, under their proper names."""
    tidy: dict[str, Any] = {}
    for key, value in given.items():
        name = key.strip().lower().replace("-", "_")
        if name not in known:
            raise ValueError(
                f"unknown {kind} {key!r}; did you mean {nearest(name, known)!r}? "
                f"Known: {', '.join(known)}"
            )
        if name in tidy:
            raise ValueError(f"{kind} {name!r} is given twice")
        tidy[name] = value
    return tidy
