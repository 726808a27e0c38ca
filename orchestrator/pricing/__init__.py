"""Estimates the memory, arithmetic and hours of a plan's jobs."""
