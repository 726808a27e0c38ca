"""All that one job computes. Nothing here knows Ray or SQL."""
