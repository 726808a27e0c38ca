"""The views that users query. They only ever gain columns, at their end.

They are defined anew after every migration, so a change here needs one, even if it is empty.
"""

from sqlalchemy import Connection

from orchestrator.store.tables import compared

LATEST = "WHERE p.id IN (SELECT MAX(id) FROM plans GROUP BY suite)"

# A filter on the view reaches the tables only if every window is partitioned by its column and,
# in SQLite, only if each step has one window.
VARIANT = "PARTITION BY suite, plan_id, task, scale, variant"


def _score(*metrics: str) -> str:
    """Return the SQL for the first of these metrics in a run's `run_scores`."""
    names = ", ".join(f"'{name}'" for name in metrics)
    own = f"s.run_id = r.id AND s.metric IN ({names})"
    return f"(SELECT s.value FROM run_scores s WHERE {own} ORDER BY s.position LIMIT 1)"


def _text_score(metric: str, kind: str = "language") -> str:
    """Return the SQL for one of our own metrics, whose name a task of lm-eval might use too."""
    return f"CASE WHEN task_kind = '{kind}' THEN {_score(metric)} END"


# A metric is a column of `runs` or a row of `run_scores`. Format 0003 stored some as both.
# `selected` and `provisional` follow the rule in orchestrator/analysis/learning_rate.py.
RESULTS = f"""
WITH by_seed AS (
    SELECT p.suite, p.baseline, pr.*, r.lr, r.seed,
        CASE WHEN j.status = 'done' AND COUNT(*) OVER w > 1 THEN r.validation_loss END AS loss,
        j.status = 'diverged' AND COUNT(*) FILTER (WHERE j.status = 'done') OVER w > 0 AS diverged,
        j.status NOT IN ('done', 'diverged') AND COUNT(*) OVER w > 1 AS missing
    FROM plans p
    JOIN planned_runs pr ON pr.plan_id = p.id
    JOIN runs r ON r.id = pr.run_id
    JOIN jobs j ON j.id = r.id
    {{where}}
    WINDOW w AS ({VARIANT}, seed)
), by_lr AS (
    SELECT *, seed = MIN(seed) OVER w AS is_first,
        CASE WHEN COUNT(loss) OVER w > 0 THEN COUNT(*) FILTER (WHERE diverged) OVER w END
            AS divergences
    FROM by_seed WINDOW w AS ({VARIANT}, lr)
), fewest AS (
    SELECT *, divergences = MIN(divergences) OVER w AS is_candidate,
        COUNT(*) FILTER (WHERE missing) OVER w > 0 AS provisional
    FROM by_lr WINDOW w AS ({VARIANT})
), counted AS (
    SELECT *, COUNT(*) FILTER (WHERE is_candidate AND is_first) OVER ({VARIANT}) AS candidates
    FROM fewest
), shared AS (
    SELECT *,
        COUNT(loss) FILTER (WHERE is_candidate) OVER ({VARIANT}, seed) = candidates AS is_shared
    FROM counted
), averaged AS (
    SELECT *, CASE WHEN is_candidate THEN
        COALESCE(AVG(loss) FILTER (WHERE is_shared) OVER w, AVG(loss) OVER w) END AS mean_loss
    FROM shared WINDOW w AS ({VARIANT}, lr)
), chosen AS (
    SELECT *, DENSE_RANK() OVER ({VARIANT} ORDER BY mean_loss NULLS LAST, lr) = 1 AS selected
    FROM averaged
)
SELECT suite, run_id, variant, task, scale, r.seed, r.lr, status, error,
    comparison || '-' || device AS comparison_id, selected,
    device, dtype, train_tokens, parameters, validation_loss,
    COALESCE(r.loss, CASE WHEN task_kind <> 'downstream' THEN {_score("loss")} END) AS loss,
    perplexity, bits_per_byte,
    COALESCE(accuracy, CASE WHEN task_kind = 'downstream' THEN {_score("acc", "exact_match")}
        ELSE {_score("accuracy")} END) AS accuracy,
    bleu, scored_tokens, cache_bytes_per_token, cache_bytes, state_bytes,
    train_tokens_per_second, train_utilisation, device_shared, device_name, cache_read_bytes, macs,
    context, vocab, baseline, plan_id, position, task_kind, sequence_accuracy, steps_to_99, chance,
    source_cache_bytes, progress, weights, recipe, provisional, model, weights_id, train_context,
    cache_format, COALESCE(kl, {_text_score("kl")}) AS kl,
    COALESCE(top_agreement, {_text_score("top_agreement")}) AS top_agreement,
    {_text_score("kl_floor")} AS kl_floor,
    {_text_score("top_agreement_ceiling")} AS top_agreement_ceiling,
    {_text_score("kl_second_half")} AS kl_second_half, {_text_score("kl_p99")} AS kl_p99,
    {_text_score("kl_key_tokens")} AS kl_key_tokens,
    CAST({_text_score("key_tokens")} AS BIGINT) AS key_tokens,
    {_text_score("retrieval", "retrieval")} AS retrieval,
    {_text_score("retrieval_keys", "retrieval")} AS retrieval_keys,
    {_text_score("retrieval_chains", "retrieval")} AS retrieval_chains,
    CAST({_text_score("retrieval_questions", "retrieval")} AS BIGINT) AS retrieval_questions,
    backend, transformers_version, shared_cache_bytes,
    COALESCE(kept_cache_bytes, cache_bytes) AS kept_cache_bytes, matched
FROM chosen
JOIN runs r ON r.id = run_id
JOIN jobs j ON j.id = run_id
ORDER BY suite, plan_id, position
"""


DOWNSTREAM_RESULTS = """
SELECT suite, r.run_id, variant, task, scale, seed, lr, selected, comparison_id, metric, value,
    standard_error, higher_is_better
FROM results r JOIN run_scores s ON s.run_id = r.run_id
WHERE task_kind = 'downstream'
ORDER BY suite, r.position, s.position
"""


COMPARISONS = f"""
SELECT {", ".join(each.name for each in compared.c if each.name not in ("plan_id", "position"))}
FROM compared JOIN (
    SELECT plan_id, task, scale, MIN(position) AS place
    FROM plans p JOIN planned_runs ON plan_id = p.id {LATEST} GROUP BY plan_id, task, scale
) AS settings USING (plan_id, task, scale)
ORDER BY plan_id DESC, place, position
"""


CELLS = """
SELECT p.suite, c.round_id, pt.variant, pt.scale, pt.vocab, j.device, j.dtype, r.threads, c.kernel,
    c.context, c.batch, COALESCE(c.status, j.status) AS status, c.tokens_per_second, c.spread,
    c.step_seconds_p50, c.step_seconds_p95, c.prefill_tokens_per_second, c.first_token_seconds,
    c.cache_bytes, c.peak_bytes, c.roofline_fraction, c.bound, c.spread > 0.1 AS noisy,
    c.weight_bytes, c.read_bytes, r.bytes_per_second AS device_bytes_per_second,
    r.flops_per_second AS device_flops_per_second, j.device_name,
    CASE WHEN c.status IS NULL THEN j.error ELSE c.error END AS error, pt.plan_id, pt.position
    {more}
FROM plans p
JOIN planned_timings pt ON pt.plan_id = p.id
JOIN timed_cells c ON c.round_id = pt.round_id AND c.model_id = pt.model_id
JOIN rounds r ON r.id = c.round_id AND r.memory {memory}
JOIN jobs j ON j.id = r.id
{{where}}
ORDER BY p.suite, pt.plan_id, c.context, {size}, pt.position
"""
VIEWS = {
    "results": RESULTS,
    "decode_results": CELLS.format(more="", memory="IS NULL", size="c.batch"),
    "serving_results": CELLS.format(more=", r.memory", memory="IS NOT NULL", size="r.memory"),
}


def define_views(connection: Connection) -> None:
    """PostgreSQL's views are replaced in place, which keeps users' grants and their own views."""
    views = {name: select.format(where=LATEST) for name, select in VIEWS.items()}
    views |= {f"{name}_history": select.format(where="") for name, select in VIEWS.items()}
    views |= {"downstream_results": DOWNSTREAM_RESULTS, "comparisons": COMPARISONS}
    for name, select in views.items():
        if connection.dialect.name == "sqlite":
            connection.exec_driver_sql(f"DROP VIEW IF EXISTS {name}")
            connection.exec_driver_sql(f"CREATE VIEW {name} AS {select}")
        else:
            connection.exec_driver_sql(f"CREATE OR REPLACE VIEW {name} AS {select}")
