"""A plug-in: an eviction rule like H2O, in which the attention that a row has received fades."""

from typing import Any

from qkvbench import Eviction


class FadingAttention(Eviction):
    name = "fading"
    row_state = 1
    half_life: float = 64  # in tokens; a suite may set it

    def observe(self, rows: Any, queries: Any) -> None:
        fading = 0.5 ** (1 / self.half_life)
        ages = queries.positions[-1] - queries.positions
        received = fading**ages @ queries.attention.sum(dim=2)  # [batch, heads, rows]
        rows.row_state[..., 0] = rows.row_state[..., 0] * fading ** len(ages) + received

    def score(self, rows: Any) -> Any:
        return rows.row_state[..., 0]
