"""The defaults that the command line and the Python API share."""

from pathlib import Path

DEFAULT_STORE = "results/results.db"
DEFAULT_SUITE = Path("benchmarks.yaml")
DEFAULT_BUDGET = "50%"
DEFAULT_SHRINK_SUITE = Path("shrink.yaml")
