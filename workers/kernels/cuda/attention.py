"""Decode attention for every softmax variant, split over the context (as in Flash-Decoding).

Each Triton program handles one split of the context for one KV head, a block of its query heads and
a block of the values' columns. With SHARED, the value is the first VALUE columns of the key, and
they form one block, so the tile of keys is not loaded again.
A tile is unpacked, and rotated if its keys are stored without RoPE, in registers.
"""

import triton
import triton.language as tl

from workers.kernels.cuda.formats import load_numbers


@triton.jit
def _tile(
    base: tl.tensor, rows: tl.tensor, stride: tl.tensor, row_mask: tl.tensor, start: tl.constexpr,
    width: tl.constexpr, block: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    columns = tl.arange(0, block)
    mask = row_mask[:, None] & (columns < width)[None, :]
    return tl.load(base + rows[:, None] * stride + start + columns[None, :], mask, other=0.0)


@triton.jit
def _cached(
    rows: tl.tensor, filled: tl.tensor, columns: tl.tensor, end: tl.constexpr, WIDTH: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    mask = filled[:, None] & (columns < end)[None, :]
    return load_numbers(rows[:, None], columns[None, :], mask, WIDTH, FORM)


@triton.jit
def _rotated(
    keys: tl.tensor, rows: tl.tensor, angles: tl.tensor, filled: tl.tensor, columns: tl.tensor,
    WIDTH: tl.constexpr, FORM: tl.constexpr, ROTATED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    mask = filled[:, None] & (columns < ROTATED)[None, :]
    pairs = angles[:, None] + (columns // 2 * 2)[None, :]
    cos, sin = tl.load(pairs, mask, other=1.0), tl.load(pairs + 1, mask, other=0.0)
    partners = _cached(rows, filled, columns ^ 1, ROTATED, WIDTH, FORM)
    return keys * cos + partners * tl.where((columns % 2 == 0)[None, :], -sin, sin)


@triton.jit
def attend_split(
    query: tl.tensor, keys: tl.tensor, values: tl.tensor, position: tl.tensor, out: tl.tensor,
    log_sums: tl.tensor, scale: tl.tensor, kv_heads: tl.tensor, capacity: tl.tensor,
    query_batch: tl.tensor, query_head: tl.tensor, query_row: tl.tensor, key_batch: tl.tensor,
    key_head: tl.tensor, key_row: tl.tensor, value_batch: tl.tensor, value_head: tl.tensor,
    value_row: tl.tensor, angles: tl.tensor, sinks: tl.tensor, KEY_FORM: tl.constexpr,
    VALUE_FORM: tl.constexpr, ROTATED: tl.constexpr,
    GROUP: tl.constexpr, MAIN: tl.constexpr, REST: tl.constexpr,
    VALUE: tl.constexpr, SHARED: tl.constexpr, BLOCK_GROUP: tl.constexpr, BLOCK_MAIN: tl.constexpr,
    BLOCK_REST: tl.constexpr, BLOCK_VALUE: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Attend to one split. A key has MAIN + REST columns; `out` is [batch*heads, splits, VALUE]."""
    group, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    b, g = group // kv_heads, group % kv_heads
    query += b * query_batch + g * query_head
    keys += b * key_batch + g * key_head
    values += b * value_batch + g * value_head
    block, pieces = tl.program_id(2), (VALUE + BLOCK_VALUE - 1) // BLOCK_VALUE
    heads = block // pieces * BLOCK_GROUP + tl.arange(0, BLOCK_GROUP)
    columns = block % pieces * BLOCK_VALUE + tl.arange(0, BLOCK_VALUE)
    is_head = heads < GROUP
    q = _tile(query, heads, query_row, is_head, 0, MAIN, BLOCK_MAIN)
    if REST > 0:
        q_rest = _tile(query, heads, query_row, is_head, MAIN, REST, BLOCK_REST)

    now = tl.load(position).to(tl.int32)
    length, main = tl.minimum(now + 1, capacity), tl.arange(0, BLOCK_MAIN)
    span = tl.cdiv(tl.cdiv(length, splits), TILE) * TILE
    end = tl.minimum((split + 1) * span, length)
    maximum = tl.full([BLOCK_GROUP], float("-inf"), tl.float32)
    total = tl.zeros([BLOCK_GROUP], tl.float32)
    sums = tl.zeros([BLOCK_GROUP, BLOCK_VALUE], tl.float32)
    for start in range(split * span, end, TILE):
        rows = start + tl.arange(0, TILE)
        filled = rows < end
        own = keys + rows.to(tl.int64) * key_row
        stored = _cached(own, filled, main, MAIN, MAIN + REST, KEY_FORM)
        k = stored
        if ROTATED > 0:  # A ring's rows after its sinks hold the latest positions.
            in_ring = now - (now - rows) % tl.maximum(capacity - sinks, 1)
            at = tl.where((now >= capacity) & (rows >= sinks), in_ring, rows)
            k = _rotated(k, own, angles + at * MAIN, filled, main, MAIN, KEY_FORM, ROTATED)
        scores = tl.dot(q, tl.trans(k.to(q.dtype)), input_precision="ieee")
        if REST > 0:
            rest = MAIN + tl.arange(0, BLOCK_REST)
            k_rest = _cached(own, filled, rest, MAIN + REST, MAIN + REST, KEY_FORM).to(q.dtype)
            scores = tl.dot(q_rest, tl.trans(k_rest), scores, input_precision="ieee")
        scores = tl.where(filled[None, :], scores * scale, float("-inf"))
        new_maximum = tl.maximum(maximum, tl.max(scores, 1))
        weights, rescale = tl.exp(scores - new_maximum[:, None]), tl.exp(maximum - new_maximum)
        if SHARED:
            v = stored.to(q.dtype)
        else:
            own = values + rows.to(tl.int64) * value_row
            v = _cached(own, filled, columns, VALUE, VALUE, VALUE_FORM).to(q.dtype)
        sums = tl.dot(weights.to(v.dtype), v, sums * rescale[:, None], input_precision="ieee")
        maximum, total = new_maximum, total * rescale + tl.sum(weights, 1)

    total = tl.maximum(total, 1e-30)  # A split past the end of the context is empty.
    places = (group * GROUP + heads) * splits + split
    mask = is_head[:, None] & (columns < VALUE)[None, :]
    tl.store(out + places[:, None] * VALUE + columns[None, :], sums / total[:, None], mask)
    tl.store(log_sums + places, maximum + tl.log(total), is_head)  # the same for all its pieces


@triton.jit
def merge_splits(
    partial: tl.tensor, log_sums: tl.tensor, out: tl.tensor, splits: tl.tensor, VALUE: tl.constexpr,
    BLOCK_VALUE: tl.constexpr, BLOCK_SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(0).to(tl.int64)
    places = head * splits + tl.arange(0, BLOCK_SPLITS)
    is_split = tl.arange(0, BLOCK_SPLITS) < splits
    totals = tl.load(log_sums + places, is_split, other=float("-inf"))
    shares = tl.exp(totals - tl.max(totals, 0))
    columns = tl.program_id(1) * BLOCK_VALUE + tl.arange(0, BLOCK_VALUE)
    mask = is_split[:, None] & (columns < VALUE)[None, :]
    parts = tl.load(partial + places[:, None] * VALUE + columns[None, :], mask, other=0.0)
    merged = tl.sum(parts * shares[:, None], 0) / tl.sum(shares, 0)
    tl.store(out + head * VALUE + columns, merged, columns < VALUE)
