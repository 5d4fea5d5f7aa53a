"""The model, its centring and its exact values."""
