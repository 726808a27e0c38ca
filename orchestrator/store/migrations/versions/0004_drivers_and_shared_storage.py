"""Running drivers, and what a store needs in order to share a storage."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "drivers",
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column("suite", sa.Text(), nullable=False),
        sa.Column("lease_until", sa.Double()),
    )
    op.create_table("former_folders", sa.Column("name", sa.Text(), primary_key=True))
    op.create_table("origin", sa.Column("id", sa.Text(), primary_key=True))
