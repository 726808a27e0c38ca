"""Runs a causal language model for the measures, which know only the protocol `Backend`."""
