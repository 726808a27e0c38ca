"""Frozen, serialisable descriptions of models, caches and jobs. Importing them needs no torch."""
