"""The small kernels of a decode step. Each program takes one head, or a piece of one row."""

import triton
import triton.language as tl


@triton.jit
def rotate(
    x: tl.tensor, angles: tl.tensor, out: tl.tensor, direction: tl.tensor, x_batch: tl.tensor,
    x_head: tl.tensor, WIDTH: tl.constexpr, ROTATED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    b, h, columns = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    row, rotated = x + b * x_batch + h * x_head, columns < ROTATED
    own = tl.load(row + columns, columns < WIDTH).to(tl.float32)
    partner = tl.load(row + (columns ^ 1), rotated, other=0.0).to(tl.float32)
    cos = tl.load(angles + columns // 2 * 2, rotated, other=1.0)
    sin = tl.load(angles + columns // 2 * 2 + 1, rotated, other=0.0) * direction
    result = own * cos + partner * tl.where(columns % 2 == 0, -sin, sin)
    tl.store(out + (b * tl.num_programs(1) + h) * WIDTH + columns, result, columns < WIDTH)


@triton.jit
def append(
    rows: tl.tensor, position: tl.tensor, slot: tl.tensor, capacity: tl.tensor,
    rows_batch: tl.tensor, rows_head: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    b, h, columns = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    row = tl.load(rows + b * rows_batch + h * rows_head + columns, columns < WIDTH)
    place = (b * tl.num_programs(1) + h) * capacity + tl.load(position) % capacity
    tl.store(slot + place * WIDTH + columns, row, columns < WIDTH)


@triton.jit
def swiglu(
    gate: tl.tensor, x: tl.tensor, out: tl.tensor, width: tl.tensor, gate_row: tl.tensor,
    x_row: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    r, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    g = tl.load(gate + r * gate_row + columns, inside, other=0.0).to(tl.float32)
    result = g * tl.sigmoid(g) * tl.load(x + r * x_row + columns, inside, other=0.0)
    tl.store(out + r * width + columns, result, inside)


@triton.jit
def recur(
    state: tl.tensor, query: tl.tensor, key: tl.tensor, value: tl.tensor, log_decay: tl.tensor,
    beta: tl.tensor, out: tl.tensor, query_batch: tl.tensor, query_head: tl.tensor,
    key_batch: tl.tensor, key_head: tl.tensor, value_batch: tl.tensor, value_head: tl.tensor,
    decay_batch: tl.tensor, decay_head: tl.tensor, decay_channel: tl.tensor, beta_batch: tl.tensor,
    beta_head: tl.tensor, KEY: tl.constexpr, VALUE: tl.constexpr, DELTA: tl.constexpr,
    BLOCK_KEY: tl.constexpr, BLOCK_VALUE: tl.constexpr,
) -> None:  # fmt: skip
    """Run the recurrence. Each program updates a block of the state's independent columns."""
    b, h = tl.program_id(0).to(tl.int64), tl.program_id(1)
    rows = tl.arange(0, BLOCK_KEY)
    columns = tl.program_id(2) * BLOCK_VALUE + tl.arange(0, BLOCK_VALUE)
    is_row, is_column, head = rows < KEY, columns < VALUE, b * tl.num_programs(1) + h
    q = tl.load(query + b * query_batch + h * query_head + rows, is_row, other=0.0).to(tl.float32)
    k = tl.load(key + b * key_batch + h * key_head + rows, is_row, other=0.0).to(tl.float32)
    u = tl.load(value + b * value_batch + h * value_head + columns, is_column, other=0.0)
    u = u.to(tl.float32)
    decays = log_decay + b * decay_batch + h * decay_head + rows * decay_channel
    decay = tl.exp(tl.load(decays, is_row, other=0.0).to(tl.float32))
    block = state + (head * KEY + rows[:, None]) * VALUE + columns[None, :]
    mask = is_row[:, None] & is_column[None, :]
    s = tl.load(block, mask, other=0.0) * decay[:, None]
    if DELTA:
        u = tl.load(beta + b * beta_batch + h * beta_head) * (u - tl.sum(s * k[:, None], 0))
    s += k[:, None] * u[None, :]
    tl.store(block, s, mask)
    tl.store(out + head * VALUE + columns, tl.sum(s * q[:, None], 0), is_column)
