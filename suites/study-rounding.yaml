# Share or round? The models of study-larger, which are not trained again, under three formats.
#
# The comparisons are q-k=v against mha and gqa-2 in about the same bytes, at a half, a quarter and
# an eighth of mha's cache, and each design's loss from a format against mha's loss from it.
name: study-rounding
variants:
  - mha
  - gqa-2
  - mqa
  - q-k=v
  - {name: mha-int8, cache: int8}
  - {name: mha-int4, cache: int4}
  - {name: mha-fit2, cache: fit2}
  - {name: gqa-2-int8, kv_heads: 2, cache: int8}
  - {name: gqa-2-int4, kv_heads: 2, cache: int4}
  - {name: gqa-2-fit2, kv_heads: 2, cache: fit2}
  - {name: mqa-int8, kv_heads: 1, cache: int8}
  - {name: mqa-int4, kv_heads: 1, cache: int4}
  - {name: mqa-fit2, kv_heads: 1, cache: fit2}
  - {name: q-k=v-int8, share: kv, cache: int8}
  - {name: q-k=v-int4, share: kv, cache: int4}
  - {name: q-k=v-fit2, share: kv, cache: fit2}
seeds: [0, 1, 2, 3]
scales:
  large: {layers: 4, width: 192, heads: 4, context: 256}
tasks:
  code: {kind: language, corpus: "builtin:python", tokenizer: bytes, holdout: {max_bytes: 65536}}
train: {recipe: modern, tokens: 2e6, batch: 16, micro_batch: 4}
resources: {cpus: 1}
