"""Finds the ways to fit a released model's cache into a budget, and says which is best."""
