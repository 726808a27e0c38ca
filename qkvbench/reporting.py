"""The `report` command."""

from workers.errors import InputError


def report() -> None:
    """Write the results as one HTML file that opens offline."""
    raise InputError("the report is not built yet")
