"""Storing a study. The parts are the truth, and the dataset is derived from them."""
