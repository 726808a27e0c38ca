"""The driver of a submitted suite. Ray starts it on the head, in the unpacked bundle."""

import sys
from pathlib import Path

from orchestrator.bundle import open_bundle
from qkvbench.formats import Format
from qkvbench.options import as_a_command
from qkvbench.running import run_and_show

if __name__ == "__main__":
    with as_a_command():
        sys.exit(run_and_show(*open_bundle(Path()), Format.TABLE))
