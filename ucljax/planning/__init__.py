"""Optimistic bounds and multi-level extended value iteration."""
