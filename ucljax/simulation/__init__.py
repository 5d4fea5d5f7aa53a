"""Rounds, leaps and measurements."""
