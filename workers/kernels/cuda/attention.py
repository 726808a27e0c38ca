"""Decode attention for every softmax variant, split over the context (as in Flash-Decoding).

A program takes one stretch of one cache head, for all the query heads of its group. With SHARED,
the value is the key's first VALUE columns, and the tile that was loaded as keys is used again.
"""

import triton
import triton.language as tl


@triton.jit
def _tile(
    base: tl.tensor, rows: tl.tensor, stride: tl.tensor, row_mask: tl.tensor, start: tl.constexpr,
    width: tl.constexpr, block: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    columns = tl.arange(0, block)
    mask = row_mask[:, None] & (columns < width)[None, :]
    return tl.load(base + rows[:, None] * stride + start + columns[None, :], mask, other=0.0)


@triton.jit
def attend_stretch(
    query: tl.tensor, keys: tl.tensor, values: tl.tensor, position: tl.tensor, out: tl.tensor,
    log_mass: tl.tensor, scale: tl.tensor, kv_heads: tl.tensor, capacity: tl.tensor,
    query_batch: tl.tensor, query_head: tl.tensor, query_row: tl.tensor, key_batch: tl.tensor,
    key_head: tl.tensor, key_row: tl.tensor, value_batch: tl.tensor, value_head: tl.tensor,
    value_row: tl.tensor, GROUP: tl.constexpr, MAIN: tl.constexpr, REST: tl.constexpr,
    VALUE: tl.constexpr, SHARED: tl.constexpr, BLOCK_GROUP: tl.constexpr, BLOCK_MAIN: tl.constexpr,
    BLOCK_REST: tl.constexpr, BLOCK_VALUE: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """A key has MAIN + REST columns. `out` is [batch * heads, splits, VALUE]."""
    group, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    b, g = group // kv_heads, group % kv_heads
    query += b * query_batch + g * query_head
    keys += b * key_batch + g * key_head
    values += b * value_batch + g * value_head
    heads = tl.program_id(2) * BLOCK_GROUP + tl.arange(0, BLOCK_GROUP)
    is_head = heads < GROUP
    q = _tile(query, heads, query_row, is_head, 0, MAIN, BLOCK_MAIN)
    if REST > 0:
        q_rest = _tile(query, heads, query_row, is_head, MAIN, REST, BLOCK_REST)

    length = tl.minimum(tl.load(position) + 1, capacity).to(tl.int32)
    stretch = tl.cdiv(tl.cdiv(length, splits), TILE) * TILE
    end = tl.minimum((split + 1) * stretch, length)
    peak = tl.full([BLOCK_GROUP], float("-inf"), tl.float32)
    mass = tl.zeros([BLOCK_GROUP], tl.float32)
    sums = tl.zeros([BLOCK_GROUP, BLOCK_VALUE], tl.float32)
    for start in range(split * stretch, end, TILE):
        rows = start + tl.arange(0, TILE)
        filled = rows < end
        k = _tile(keys, rows, key_row, filled, 0, MAIN, BLOCK_MAIN)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if REST > 0:
            k_rest = _tile(keys, rows, key_row, filled, MAIN, REST, BLOCK_REST)
            scores = tl.dot(q_rest, tl.trans(k_rest), scores, input_precision="ieee")
        scores = tl.where(filled[None, :], scores * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        v = k if SHARED else _tile(values, rows, value_row, filled, 0, VALUE, BLOCK_VALUE)
        sums = tl.dot(weights.to(v.dtype), v, sums * fade[:, None], input_precision="ieee")
        peak, mass = new_peak, mass * fade + tl.sum(weights, 1)

    mass = tl.maximum(mass, 1e-30)  # a stretch past the end is empty
    places, columns = (group * GROUP + heads) * splits + split, tl.arange(0, BLOCK_VALUE)
    mask = is_head[:, None] & (columns < VALUE)[None, :]
    tl.store(out + places[:, None] * VALUE + columns[None, :], sums / mass[:, None], mask)
    tl.store(log_mass + places, peak + tl.log(mass), is_head)


@triton.jit
def merge_stretches(
    partial: tl.tensor, log_mass: tl.tensor, out: tl.tensor, splits: tl.tensor, VALUE: tl.constexpr,
    BLOCK_VALUE: tl.constexpr, BLOCK_SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(0).to(tl.int64)
    places, is_split = (
        head * splits + tl.arange(0, BLOCK_SPLITS),
        tl.arange(0, BLOCK_SPLITS) < splits,
    )
    masses = tl.load(log_mass + places, is_split, other=float("-inf"))
    shares = tl.exp(masses - tl.max(masses, 0))
    parts = _tile(partial, places, VALUE, is_split, 0, VALUE, BLOCK_VALUE)
    columns = tl.arange(0, BLOCK_VALUE)
    merged = tl.sum(parts * shares[:, None], 0) / tl.sum(shares, 0)
    tl.store(out + head * VALUE + columns, merged, columns < VALUE)
