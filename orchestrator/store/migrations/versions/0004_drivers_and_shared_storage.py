"""Running drivers, shared storages, backends, and the standard errors of breakdowns."""

import re

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

SURE_STEPS = 80  # with the wrong kernels, every run of this length that was tried diverged


def _reopen_mixed_up_trainings() -> None:
    """Make the runs pending again whose gradients may have come from mixed-up kernels.

    With format 0002 on a Zen 4 or 5, two workers that compiled at once could leave a wrong backward
    pass on disk. Within tens of steps it makes a gradient infinite, at any learning rate. So if
    that happened to a run at an ordinary rate, only trainings that lasted longer are trusted.
    """
    connection = op.get_bind()
    query = sa.text(
        "SELECT id, error, provenance, spec, lr, weights FROM jobs JOIN runs USING (id) "
        "WHERE kind = 'train' AND status IN ('done', 'diverged') AND device = 'cpu' "
        "AND dtype = 'float32' AND device_name LIKE 'AMD%'"
    )
    found = connection.execute(query.columns(provenance=sa.JSON(), spec=sa.JSON())).all()
    exposed = [row for row in found if "shard" not in (row.provenance or {}).get("placement", {})]
    if not any(row.lr <= 1 and re.search("gradient (inf|nan)", row.error or "") for row in exposed):
        return
    exposed = [row for row in exposed if row.error or row.spec["recipe"]["steps"] < SURE_STEPS]
    chosen = "IN (SELECT id FROM runs WHERE id = :id OR weights = :weights)"  # and their scorings
    figures = "loss validation_loss perplexity bits_per_byte accuracy bleu weights"
    figures += " sequence_accuracy steps_to_99"
    details = "curve_points run_scores breakdowns similarities attention_maps"
    for statement in (
        *(f"DELETE FROM {table} WHERE run_id {chosen}" for table in details.split()),
        f"UPDATE jobs SET status = 'pending', error = NULL, progress = NULL WHERE id {chosen}",
        f"UPDATE runs SET {' = NULL, '.join(figures.split())} = NULL WHERE id {chosen}",
    ):
        keys = [{"id": row.id, "weights": row.weights} for row in exposed]
        connection.execute(sa.text(statement), keys)


def upgrade() -> None:
    _reopen_mixed_up_trainings()
    op.create_table(
        "drivers",
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column("suite", sa.Text(), nullable=False),
        sa.Column("lease_until", sa.Double()),
    )
    op.create_table("former_folders", sa.Column("name", sa.Text(), primary_key=True))
    op.create_table("origin", sa.Column("id", sa.Text(), primary_key=True))
    op.add_column("breakdowns", sa.Column("standard_error", sa.Double()))
    op.add_column("breakdowns", sa.Column("windows", sa.BigInteger()))
    op.add_column("runs", sa.Column("backend", sa.Text(), nullable=False, server_default="native"))
    op.add_column("runs", sa.Column("transformers_version", sa.Text()))
