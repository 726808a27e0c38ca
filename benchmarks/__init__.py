"""qkvbench's own speed. Run each with `python -m benchmarks.NAME` on an otherwise idle machine."""
