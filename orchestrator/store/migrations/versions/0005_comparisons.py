"""Stored comparisons, fitted matrices, the cache that eviction keeps, and matched settings."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

COMPARED = {
    sa.Text: """suite comparison_id variant metric baseline change_unit verdict notes answer recipe
        model paired_by cache_format backend matched""",
    sa.Boolean: "pareto provisional",
    sa.BigInteger: """seeds parameters cache_bytes cache_bytes_per_token cache_read_bytes
        state_bytes source_cache_bytes macs decode_context decode_batch seeds_needed pairs
        train_tokens key_tokens retrieval_questions shared_cache_bytes kept_cache_bytes""",
    sa.Double: """lr bits_per_byte accuracy sequence_accuracy steps_to_99 bleu chance
        decode_tokens_per_second change_half_width detectable_change context_chance kl
        top_agreement kl_floor""",
}
ESTIMATES = """quality change speed_ratio kl_second_half kl_p99 kl_key_tokens retrieval
    retrieval_keys retrieval_chains""".split()


def upgrade() -> None:
    shared = sa.Column("shared_cache_bytes", sa.BigInteger(), nullable=False, server_default="0")
    op.add_column("runs", shared)
    op.add_column("runs", sa.Column("kept_cache_bytes", sa.BigInteger()))
    op.add_column("runs", sa.Column("matrices", sa.Text()))
    op.add_column("planned_runs", sa.Column("matched", sa.Text()))
    op.create_index("ix_planned_runs_run_id", "planned_runs", ["run_id"])
    plan = sa.ForeignKey("plans.id", ondelete="CASCADE")
    op.create_table(
        "compared",
        sa.Column("plan_id", sa.Integer(), plan, primary_key=True),
        *(sa.Column(name, sa.Text(), primary_key=True) for name in ("task", "scale")),
        sa.Column("position", sa.Integer(), primary_key=True),
        *(sa.Column(name, kind) for kind, names in COMPARED.items() for name in names.split()),
        *(
            sa.Column(name + end, sa.Double())
            for name in ESTIMATES
            for end in ("", "_low", "_high")
        ),
    )
