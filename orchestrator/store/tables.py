"""The tables of the current format. Users query the views instead."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Connection,
    DateTime,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
)

from workers.spec.events import Status

IDS_A_QUERY = 500
OPEN: tuple[Status, ...] = ("pending", "running", "cancelled")

Row = dict[str, Any]
metadata = MetaData()


def in_chunks(ids: Collection[str]) -> Iterator[list[str]]:
    """Split the ids into groups, because a SQL statement takes a limited number of values."""
    ordered = sorted(ids)
    return (ordered[at : at + IDS_A_QUERY] for at in range(0, len(ordered), IDS_A_QUERY))


def insert_rows(connection: Connection, table: Table, rows: Iterable[Row]) -> None:
    if rows := list(rows):
        connection.execute(table.insert(), rows)


def _columns(kind: Any, names: str, **options: Any) -> list[Column[Any]]:
    return [Column(name, kind, **options) for name in names.split()]


def _estimates(names: str) -> list[Column[Any]]:
    return [Column(name + end, Double) for name in names.split() for end in ("", "_low", "_high")]


jobs = Table(
    "jobs",
    metadata,
    Column("id", Text, primary_key=True),
    *_columns(Text, "kind status device dtype", nullable=False),
    Column("spec", JSON, nullable=False),
    *_columns(Text, "device_name error"),
    Column("provenance", JSON(none_as_null=True)),
    *_columns(DateTime(timezone=True), "started_at finished_at"),
    Column("attempt", Integer, nullable=False, server_default="0"),
    Column("driver", Text, index=True),  # the driver that holds the lease
    *_columns(Double, "lease_until progress"),
    Column("seconds", Double),  # the running time of all attempts together
)

runs = Table(
    "runs",
    metadata,
    Column("id", ForeignKey("jobs.id"), primary_key=True),
    Column("lr", Double, nullable=False),
    *_columns(BigInteger, "seed context vocab train_tokens parameters macs", nullable=False),
    *_columns(
        BigInteger, "cache_bytes_per_token cache_bytes cache_read_bytes state_bytes", nullable=False
    ),
    Column("cache_layout", JSON, nullable=False),
    *_columns(Double, "validation_loss loss perplexity bits_per_byte accuracy"),
    Column("scored_tokens", BigInteger),
    *_columns(Double, "train_tokens_per_second train_utilisation"),
    Column("device_shared", Boolean),
    Column("task_kind", Text, nullable=False, server_default="language"),
    Column("source_cache_bytes", BigInteger, nullable=False, server_default="0"),
    *_columns(Double, "sequence_accuracy bleu chance"),
    Column("steps_to_99", BigInteger),
    Column("weights", Text),
    Column("recipe", Text, nullable=False, server_default="classic"),
    Column("weights_id", Text, index=True),
    Column("train_context", BigInteger),
    *_columns(Double, "kl top_agreement"),  # only format 0003 wrote these; see `run_scores`
    Column("cache_format", Text),
    Column("backend", Text, nullable=False, server_default="native"),
    Column("transformers_version", Text),
    Column("shared_cache_bytes", BigInteger, nullable=False, server_default="0"),
    Column("kept_cache_bytes", BigInteger),  # NULL before format 0005, when nothing was evicted
    Column("matrices", Text),
)

run_scores = Table(
    "run_scores",
    metadata,
    Column("run_id", ForeignKey("runs.id"), primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("metric", Text, nullable=False),
    Column("value", Double, nullable=False),
    Column("higher_is_better", Boolean, nullable=False),
    Column("standard_error", Double),
    *_columns(JSON(none_as_null=True), "items item_sizes"),
)

breakdowns = Table(
    "breakdowns",
    metadata,
    Column("run_id", ForeignKey("runs.id"), primary_key=True),
    Column("name", Text, primary_key=True),
    Column("low", BigInteger, primary_key=True),
    *_columns(BigInteger, "high count", nullable=False),
    Column("value", Double, nullable=False),
    Column("standard_error", Double),
    Column("windows", BigInteger),
)

similarities = Table(
    "similarities",
    metadata,
    Column("run_id", ForeignKey("runs.id"), primary_key=True),
    *_columns(Text, "layer measure", primary_key=True),
    *_columns(Double, "trained untrained"),
)

attention_maps = Table(
    "attention_maps",
    metadata,
    Column("run_id", ForeignKey("runs.id"), primary_key=True),
    Column("layer", Text, primary_key=True),
    *_columns(Integer, "heads queries keys", nullable=False),
    Column("weights", LargeBinary, nullable=False),
)

curve_points = Table(
    "curve_points",
    metadata,
    Column("run_id", ForeignKey("runs.id"), primary_key=True),
    Column("step", BigInteger, primary_key=True),
    *_columns(Double, "loss gradient_norm lr", nullable=False),
    Column("validation_loss", Double),  # measured at a few of the points only
)

rounds = Table(
    "rounds",
    metadata,
    Column("id", ForeignKey("jobs.id"), primary_key=True),
    Column("threads", Integer, nullable=False),
    *_columns(Double, "bytes_per_second flops_per_second"),
    Column("memory", BigInteger),  # set if every model gets as many sequences as fit in it
)

timed_cells = Table(
    "timed_cells",
    metadata,
    Column("round_id", ForeignKey("rounds.id"), primary_key=True),
    Column("model_id", Text, primary_key=True),
    *_columns(Integer, "context batch", primary_key=True),
    Column("status", Text),  # NULL until it is timed; the view then shows its round's status
    *_columns(Text, "error kernel bound"),
    *_columns(Double, "tokens_per_second spread step_seconds_p50 step_seconds_p95"),
    *_columns(Double, "prefill_tokens_per_second first_token_seconds roofline_fraction"),
    *_columns(BigInteger, "cache_bytes weight_bytes peak_bytes read_bytes"),
    Column("samples", JSON(none_as_null=True)),
)

# The columns by which other rows belong to a job.
DETAILS = (
    curve_points.c.run_id,
    breakdowns.c.run_id,
    similarities.c.run_id,
    attention_maps.c.run_id,
    run_scores.c.run_id,
    timed_cells.c.round_id,
)

plans = Table(
    "plans",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("suite", Text, nullable=False, index=True),
    *_columns(Text, "digest baseline", nullable=False),
    Column("settings", JSON, nullable=False),
    Column("created_at", DateTime(timezone=True), nullable=False),
)

planned_runs = Table(
    "planned_runs",
    metadata,
    Column("plan_id", ForeignKey("plans.id"), primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("run_id", ForeignKey("runs.id"), nullable=False, index=True),
    *_columns(Text, "variant task scale comparison", nullable=False),
    *_columns(Text, "model matched"),
    Index("ix_planned_runs_setting", "plan_id", "task", "scale"),
)

planned_timings = Table(
    "planned_timings",
    metadata,
    Column("plan_id", ForeignKey("plans.id"), primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("round_id", ForeignKey("rounds.id"), nullable=False),
    *_columns(Text, "model_id variant scale", nullable=False),
    Column("vocab", Integer, nullable=False),
)

# The columns by which a plan lists its jobs.
LABELS = (planned_runs.c.run_id, planned_timings.c.round_id)

# The rows of the view `comparisons`, which comparisons.py derives from the tables above.
# It is made after the migrations, so one that adds a column must first check that it exists.
compared = Table(
    "compared",
    metadata,
    Column("plan_id", ForeignKey("plans.id", ondelete="CASCADE"), primary_key=True),
    Column("suite", Text),
    *_columns(Text, "task scale", primary_key=True),
    Column("position", Integer, primary_key=True),  # within its task and scale
    *_columns(Text, "variant comparison_id"),
    Column("lr", Double),
    Column("seeds", BigInteger),
    Column("metric", Text),
    *_estimates("quality"),
    *_columns(Double, "bits_per_byte accuracy sequence_accuracy steps_to_99 bleu chance"),
    Column("baseline", Text),
    *_estimates("change"),
    *_columns(Text, "change_unit verdict"),
    Column("pareto", Boolean),
    *_columns(BigInteger, "parameters cache_bytes cache_bytes_per_token cache_read_bytes"),
    *_columns(BigInteger, "state_bytes source_cache_bytes macs"),
    Column("decode_tokens_per_second", Double),
    *_columns(BigInteger, "decode_context decode_batch"),
    *_columns(Text, "notes answer"),
    *_columns(Double, "change_half_width detectable_change"),
    Column("seeds_needed", BigInteger),
    Column("provisional", Boolean),
    Column("recipe", Text),
    Column("context_chance", Double),
    *_columns(Text, "model paired_by"),
    Column("pairs", BigInteger),
    *_columns(Double, "kl top_agreement"),
    Column("cache_format", Text),
    Column("train_tokens", BigInteger),
    *_estimates("speed_ratio"),
    Column("kl_floor", Double),
    Column("backend", Text),
    *_columns(BigInteger, "key_tokens retrieval_questions"),
    *_estimates("kl_second_half kl_p99 kl_key_tokens retrieval retrieval_keys retrieval_chains"),
    *_columns(BigInteger, "shared_cache_bytes kept_cache_bytes"),
    Column("matched", Text),
)

drivers = Table(
    "drivers",
    metadata,
    Column("name", Text, primary_key=True),
    Column("suite", Text, nullable=False),
    Column("lease_until", Double),  # NULL once the driver counts as dead
)

# Folders of a storage that no run names any more, and in which `prune` still looks for files.
former_folders = Table("former_folders", metadata, Column("name", Text, primary_key=True))

# One random id, which a store shares only with its copies.
origin = Table("origin", metadata, Column("id", Text, primary_key=True))
