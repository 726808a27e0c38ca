"""Recipes, runs that only score, and timings at equal memory."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("rounds", sa.Column("memory", sa.BigInteger()))
    op.add_column("curve_points", sa.Column("validation_loss", sa.Double()))
    op.add_column("runs", sa.Column("recipe", sa.Text(), nullable=False, server_default="classic"))
    op.add_column("jobs", sa.Column("seconds", sa.Double()))
    op.add_column("runs", sa.Column("weights_id", sa.Text()))
    op.create_index("ix_runs_weights_id", "runs", ["weights_id"])
    op.add_column("runs", sa.Column("train_context", sa.BigInteger()))
    op.execute("UPDATE runs SET train_context = context")
    op.add_column("runs", sa.Column("cache_format", sa.Text()))
    op.add_column("runs", sa.Column("kl", sa.Double()))
    op.add_column("runs", sa.Column("top_agreement", sa.Double()))
    op.add_column("planned_runs", sa.Column("model", sa.Text()))
    op.create_table(
        "run_scores",
        sa.Column("run_id", sa.Text(), sa.ForeignKey("runs.id"), primary_key=True),
        sa.Column("position", sa.Integer(), primary_key=True),
        sa.Column("metric", sa.Text(), nullable=False),
        sa.Column("value", sa.Double(), nullable=False),
        sa.Column("higher_is_better", sa.Boolean(), nullable=False),
        sa.Column("standard_error", sa.Double()),
        sa.Column("items", sa.JSON()),
        sa.Column("item_sizes", sa.JSON()),
    )
