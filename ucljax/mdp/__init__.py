"""The task, the model, its features and its exact values."""
