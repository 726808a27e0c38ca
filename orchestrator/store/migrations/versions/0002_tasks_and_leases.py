"""Columns and tables for every kind of task, and leases on jobs."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def _details(name: str, *columns: sa.Column[object], key: list[str]) -> None:
    op.create_table(
        name,
        sa.Column("run_id", sa.Text(), nullable=False),
        *columns,
        sa.ForeignKeyConstraint(["run_id"], ["runs.id"]),
        sa.PrimaryKeyConstraint("run_id", *key),
    )


def _required(kind: type[sa.types.TypeEngine[Any]], names: str) -> list[sa.Column[object]]:
    return [sa.Column(name, kind(), nullable=False) for name in names.split()]


def upgrade() -> None:
    for column in (
        sa.Column("task_kind", sa.Text(), nullable=False, server_default="language"),
        sa.Column("source_cache_bytes", sa.BigInteger(), nullable=False, server_default="0"),
        sa.Column("sequence_accuracy", sa.Double()),
        sa.Column("bleu", sa.Double()),
        sa.Column("chance", sa.Double()),
        sa.Column("steps_to_99", sa.BigInteger()),
        sa.Column("weights", sa.Text()),
    ):
        op.add_column("runs", column)
    for column in (
        sa.Column("attempt", sa.Integer(), nullable=False, server_default="0"),
        sa.Column("driver", sa.Text()),
        sa.Column("lease_until", sa.Double()),
        sa.Column("progress", sa.Double()),
    ):
        op.add_column("jobs", column)
    op.create_index("ix_jobs_driver", "jobs", ["driver"])
    op.create_index("ix_planned_runs_setting", "planned_runs", ["plan_id", "task", "scale"])
    _details(
        "breakdowns",
        *_required(sa.Text, "name"),
        *_required(sa.BigInteger, "low high count"),
        *_required(sa.Double, "value"),
        key=["name", "low"],
    )
    _details(
        "similarities",
        *_required(sa.Text, "layer measure"),
        sa.Column("trained", sa.Double()),
        sa.Column("untrained", sa.Double()),
        key=["layer", "measure"],
    )
    _details(
        "attention_maps",
        *_required(sa.Text, "layer"),
        *_required(sa.Integer, "heads queries keys"),
        *_required(sa.LargeBinary, "weights"),
        key=["layer"],
    )
