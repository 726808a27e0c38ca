"""The options of a run. None of them changes a result."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Options:
    """The flags of `qkvbench run`. `db` and `storage` may contain passwords."""

    db: str = field(repr=False)
    storage: str | None = field(default=None, repr=False)
    address: str | None = None
    in_process: bool = False
    retry_failed: bool = False
    retime: bool = False
    wait_for_nodes: bool = False
    rebuild_weights: bool | None = None
    """Whether to make all the weights that the storage lacks. By default, only those it lost."""
