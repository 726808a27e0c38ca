"""Reads and writes models in the format of `transformers`."""
