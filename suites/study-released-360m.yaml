# Does the order of study-released hold for a larger model? The text and the context are the same.
# SmolLM2-360M caches 640 numbers for a token in each layer, so rank 320 is half.
#
# The comparisons are each variant against the released model.
name: study-released-360m
variants:
  - released
  - {name: int8, cache: int8}
  - {name: int4, cache: int4}
  - {name: window-512-sinks, window: 512, sinks: 4}
  - {name: rank-320, kind: low-rank, rank: 320}
  - {name: rank-320-int8, kind: low-rank, rank: 320, cache: int8}
  - q-k=v
scales:
  smollm2-360m: {model: HuggingFaceTB/SmolLM2-360M, context: 1024, calibration_tokens: 8192}
tasks:
  wikitext: {corpus: wikitext-2/test.txt, holdout: {fraction: 0.25, max_bytes: 40000}}
train: none
decode: none
resources: {cpus: 1}
