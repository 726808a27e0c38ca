"""Tasks: the batches that a model learns from, its loss, and how it is scored."""
