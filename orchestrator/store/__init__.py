"""The SQL store. `writer` is for the driver alone; all else here only reads."""
