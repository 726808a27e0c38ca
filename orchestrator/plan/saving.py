"""Moved to `orchestrator.driver.saving`."""

from orchestrator.driver.saving import cost_columns, read_results

__all__ = ["cost_columns", "read_results"]
