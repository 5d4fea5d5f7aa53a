"""Describing a study: its options, its families and agents, and its cells."""
