"""The view `comparisons`, fitted matrices, the cache that eviction keeps, and matched settings."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    shared = sa.Column("shared_cache_bytes", sa.BigInteger(), nullable=False, server_default="0")
    op.add_column("runs", shared)
    op.add_column("runs", sa.Column("kept_cache_bytes", sa.BigInteger()))
    op.add_column("runs", sa.Column("matrices", sa.Text()))
    op.add_column("planned_runs", sa.Column("matched", sa.Text()))
    op.create_index("ix_planned_runs_run_id", "planned_runs", ["run_id"])
