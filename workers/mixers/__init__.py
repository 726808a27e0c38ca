"""The token mixers. Their settings and cache layouts are in `workers.spec`."""
