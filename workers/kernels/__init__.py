"""The arithmetic behind a `Step`: plain torch here, and its fast twins in `cpu` and `cuda`."""
