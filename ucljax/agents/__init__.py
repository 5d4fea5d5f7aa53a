"""The agent protocol, and one file per algorithm."""
