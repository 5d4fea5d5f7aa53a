"""Confidence ellipsoids, and the stack of levels that UPAC-UCLK keeps them in."""
