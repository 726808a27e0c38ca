"""The decode step that runs on the Triton kernels. Linear layers and norms stay with torch."""

import torch
from torch import Tensor
from triton import OutOfResources, cdiv, next_power_of_2

from workers.cache.formats.base import GROUP, CacheFormat
from workers.kernels.cuda import attention, formats, rowwise
from workers.kernels.layout import as_matrix, dense_rows, shares_rows
from workers.kernels.softmax import fold_groups
from workers.kernels.static import StaticStep
from workers.kernels.stored import NoKernelError, Stored

# None of these is tuned on a GPU yet. An H100 gets two programs for each of 132 multiprocessors.
PROGRAMS = 256
TILE_BYTES = 16 * 1024
STAGES = 3
WARPS = 4
MAX_SPLITS = 64
COLUMNS, MERGED_COLUMNS = 512, 128  # of the values that one program sums in its registers

Tiling = tuple[int, int, int]  # a program's rows and query heads, and the tiles that it has loading
_FITTING: dict[object, Tiling] = {}


def _block(size: int) -> int:
    """Round a size up to a block size: a power of two, and at least the 16 that `tl.dot` needs."""
    return max(16, int(next_power_of_2(size)))


def _tilings(row_bytes: int, group: int) -> list[Tiling]:
    """Return the preferred tiling, and then those that need ever less shared memory."""
    heads, most = min(32, _block(group)), max(16, TILE_BYTES // row_bytes)
    pipelined = [(rows, heads, STAGES) for rows in (128, 64, 32, 16) if rows <= most]
    return [*pipelined, (16, 16, 2), (16, 16, 1)]


def _readable(rows: Tensor, form: CacheFormat | None) -> tuple[Tensor, int]:
    """Return the rows as the kernels take them, and the number of their format."""
    if form is None:
        return rows, 0
    if form.name in ("float16", "bfloat16"):
        return rows.view(getattr(torch, form.name)), 0
    return rows, formats.NUMBERS[form.name]


class TritonStep(StaticStep):
    kernels = "triton"

    def rotate(self, x: Tensor, width: int, inverse: bool = False) -> Tensor:
        if not width:
            return x
        x, out, size = dense_rows(x), x.new_empty(x.shape), x.shape[-1]
        angles, direction = self._positions.cos_sin(width), -1.0 if inverse else 1.0
        rowwise.rotate[x.shape[:2]](
            x, angles, out, direction, *x.stride()[:2], size, width, _block(size), num_warps=1
        )
        return out

    def _append(self, rows: Tensor, position: Tensor, buffer: Tensor) -> None:
        rows, (capacity, width) = dense_rows(rows), buffer.shape[2:]
        rowwise.append[rows.shape[:2]](
            rows, position, buffer, capacity, *rows.stride()[:2], width, _block(width),
            num_warps=1,
        )  # fmt: skip

    def _append_packed(
        self, rows: Tensor, form: CacheFormat, position: Tensor, buffer: Tensor
    ) -> None:
        if form.name not in formats.NUMBERS:
            self._append(form.pack(rows), position, buffer)
            return
        (capacity, stride), width = buffer.shape[2:], rows.shape[-1]
        block = _block(width) if form.name == "float8" else GROUP
        formats.append_packed[*rows.shape[:2], cdiv(width, block)](
            rows, position, buffer, capacity, *rows.stride()[:2], stride,
            width, formats.NUMBERS[form.name], block, num_warps=1,
        )  # fmt: skip

    def _unpack(self, packed: Tensor, form: CacheFormat, out: Tensor) -> None:
        (rows, number), (count, width) = _readable(packed, form), out.shape
        tile = cdiv(TILE_BYTES // 4, _block(width))
        formats.unpack[(cdiv(count, tile),)](
            rows, out, count, rows.stride(0), width, number, _block(width), tile
        )

    def _attend(self, query: Tensor, key: Stored, value: Stored, scale: float) -> Tensor:
        """The first tiling that fits the device is kept, so a graph's capture tries no other."""
        (keys, key_form), (values, value_form) = (_readable(x.rows, x.form) for x in (key, value))
        (batch, kv_heads, capacity, _), key_width, width = keys.shape, key.width, value.width
        folded = fold_groups(query, kv_heads)
        shared = shares_rows(keys, values) and (width == key_width or not key.rotated)
        group, main = folded.shape[2], width if shared else key_width
        angles = self._common.all_angles(key.rotated, key_width) if key.rotated else query
        columns = _block(width if shared else min(width, COLUMNS))
        heads, out = batch * query.shape[1], query.new_empty(*query.shape[:-1], width)
        constants = key_form, value_form, key.rotated, group, main, key_width - main, width, shared
        layouts = [(x.device, x.dtype, x.shape, x.stride()) for x in (folded, keys, values)]
        problem = *constants, *layouts, key.sinks
        tilings = _tilings(max(_block(main), columns) * query.element_size(), group)

        for tile, block_group, stages in [_FITTING[problem]] if problem in _FITTING else tilings:
            blocks = cdiv(group, block_group) * cdiv(width, columns)
            wanted = cdiv(PROGRAMS, batch * kv_heads * blocks)
            splits = min(wanted, cdiv(capacity, 2 * tile), MAX_SPLITS)
            log_sums = out.new_empty(heads, splits, dtype=torch.float32)
            partial = out if splits == 1 else log_sums.new_empty(heads, splits, width)
            try:
                attention.attend_split[batch * kv_heads, splits, blocks](
                    folded, keys, values, self.positions, partial, log_sums,
                    scale, kv_heads, capacity,
                    *folded.stride()[:3], *keys.stride()[:3], *values.stride()[:3],
                    angles, key.sinks, *constants,
                    block_group, _block(main), _block(key_width - main), columns, tile,
                    num_stages=stages, num_warps=WARPS,
                )  # fmt: skip
            except OutOfResources:  # The compiled kernel needs more than the device has.
                continue
            _FITTING[problem] = tile, block_group, stages
            if splits > 1:
                merged = min(columns, MERGED_COLUMNS)
                attention.merge_splits[heads, cdiv(width, merged)](
                    partial, log_sums, out, splits, width, merged, next_power_of_2(splits)
                )
            return out
        raise NoKernelError

    def _recur(
        self,
        state: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        log_decay: Tensor,
        beta: Tensor | None,
    ) -> Tensor:
        batch, heads, key_width, width = state.shape
        out, betas = value.new_empty(value.shape), value if beta is None else beta
        strides = [stride for x in (query, key, value) for stride in x.stride()[:2]]
        rowwise.recur[batch, heads, cdiv(width, 32)](
            state, query, key, value, log_decay, betas, out,
            *strides, *log_decay.stride(), *betas.stride()[:2],
            key_width, width, beta is not None, _block(key_width), 32,
        )  # fmt: skip
        return out

    def swiglu(self, gate: Tensor, x: Tensor) -> Tensor:
        gate, x = torch.broadcast_tensors(gate, x)
        out, gates, rows = x.new_empty(x.shape), as_matrix(gate), as_matrix(x)
        count, width = rows.shape
        rowwise.swiglu[count, cdiv(width, 512)](
            gates, rows, out, width, gates.stride(0), rows.stride(0), 512
        )
        return out
