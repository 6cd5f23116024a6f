"""Weights whose every number is the same, so that a mix of two versions shows."""

import numpy as np


def arrays(value, size=3):
    return {"a": np.full(size, value, np.int64), "b": {"c": np.full((2, size), value, np.float64)}}


def version_in(target):
    """The one value that all of a whole version's numbers have."""
    first = target["a"][0]
    assert (target["a"] == first).all() and (target["b"]["c"] == first).all()
    return first
