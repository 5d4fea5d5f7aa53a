"""Results as values that JSON can hold."""

import math
from typing import Any

import numpy as np


def plain(value: Any) -> Any:
    """JSON has no NumPy types, NaN or infinity."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
