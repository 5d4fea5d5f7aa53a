"""Figures, statistics and a page from a dataset of results."""

from ucljax.report.ellipses import confidence_ellipses
from ucljax.report.figures import (
    against_option,
    against_rounds,
    agents,
    coverage,
    envelope,
    mistakes_against_epsilon,
    samples_per_level,
)
from ucljax.report.page import write_report
from ucljax.report.results import renamed
from ucljax.report.summary import statistics

__all__ = [
    "against_option",
    "against_rounds",
    "agents",
    "confidence_ellipses",
    "coverage",
    "envelope",
    "mistakes_against_epsilon",
    "renamed",
    "samples_per_level",
    "statistics",
    "write_report",
]
