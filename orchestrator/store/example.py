"""The results that ship inside the package: those of the suites study*.yaml."""

import hashlib
import lzma
from importlib import resources

from sqlalchemy import select

from orchestrator.store.connection import REVISIONS, Store, open_for_reading
from orchestrator.store.schema import migrate
from orchestrator.store.tables import jobs
from workers.data.arrays import cache_root, is_prepared, publishing
from workers.errors import InputError

PACKED = resources.files("orchestrator.store") / "example.db.xz"


def example_store() -> str:
    """Return the path of the example, which is unpacked and migrated once, in the data cache."""
    if not PACKED.is_file():
        raise InputError("this copy of qkvbench lacks its example; install it again")
    packed = PACKED.read_bytes()
    key = f"example-{REVISIONS[-1]}-{hashlib.sha256(packed).hexdigest()[:16]}"
    if not is_prepared(key):
        try:
            with publishing(key) as folder:
                if folder:
                    (folder / "example.db").write_bytes(lzma.decompress(packed))
                    migrate(Store(folder / "example.db"), again=True)
        except OSError as error:
            raise InputError(
                f"cannot unpack the example in {cache_root()} ({error.strerror}); "
                "set QKVBENCH_DATA to another folder"
            ) from None
    return str(cache_root() / key / "example.db")


def describe() -> str:
    """Return the label that is shown with the example."""
    with open_for_reading(example_store()).connect() as connection:
        named = select(jobs.c.device_name).where(jobs.c.device_name.is_not(None)).distinct()
        hardware = " and ".join(sorted(connection.scalars(named)))
    return f"The example that ships with qkvbench: small models, run on {hardware}."
