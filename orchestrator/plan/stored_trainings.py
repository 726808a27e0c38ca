"""Moved to `orchestrator.store.trainings`."""

from orchestrator.store.trainings import is_reusable, stored_trainings

__all__ = ["is_reusable", "stored_trainings"]
