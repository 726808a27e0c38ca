"""Tables and figures to paste into a paper."""
