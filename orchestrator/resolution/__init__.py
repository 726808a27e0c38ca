"""Turns a suite's names and paths into models and prepared data."""
