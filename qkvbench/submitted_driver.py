"""The driver of a submitted suite. Ray starts it on the head, in the unpacked bundle."""

import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

from orchestrator.driver.bundle import open_bundle
from orchestrator.store.connection import locate
from qkvbench.cli.options import as_a_command
from qkvbench.cli.run import show_run
from qkvbench.output.formats import Format, say


def main() -> int:
    """Run the suite. Nobody is there to start it again, so it waits if the store is down."""
    file, options = open_bundle(Path())
    run = partial(show_run, file, options, Format.TABLE)
    with suppress(KeyboardInterrupt):
        return locate(options.db).wait_out_outages(run, say).status
    return 130


if __name__ == "__main__":
    with as_a_command():
        sys.exit(main())
