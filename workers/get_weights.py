"""The old place of `workers.weights.getting`."""

from workers.weights.getting import WeightGetter

__all__ = ["WeightGetter"]
