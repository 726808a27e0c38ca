"""The ways in which a cache can be stored. Importing them loads no torch."""
