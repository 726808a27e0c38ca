"""Preparing a task's data, once, as arrays that jobs map into memory."""
