"""The conversions, in the order in which they are applied. docs/shrinking.md explains them."""

from workers.conversion import key_heads, keys_as_values, low_rank

CONVERSIONS = [key_heads.CONVERSION, keys_as_values.CONVERSION, low_rank.CONVERSION]
