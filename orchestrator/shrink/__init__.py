"""Finds the cache setting that suits each engine best, and says how to switch it on."""
