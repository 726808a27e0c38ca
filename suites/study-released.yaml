# SmolLM2-135M under each cache format, window and conversion. It needs the test split of WikiText-2
# (Merity et al., 2016), in its word-level form, as wikitext-2/test.txt in the current folder.
#
# The comparisons are each variant against the released model, and against the best at its cache.
name: study-released
variants:
  - released
  - {name: int8, cache: int8}
  - {name: float8, cache: float8}
  - {name: int4, cache: int4}
  - {name: window-512, window: 512}
  - {name: window-512-sinks, window: 512, sinks: 4}
  - {name: window-256-sinks, window: 256, sinks: 4}
  - {name: rank-352-int8, kind: low-rank, rank: 352, cache: int8}
  - {name: rank-192, kind: low-rank, rank: 192}
  - {name: rank-192-int8, kind: low-rank, rank: 192, cache: int8}
  - q-k=v
  - mqa
scales:
  smollm2-135m: &model
    model: HuggingFaceTB/SmolLM2-135M
    context: 1024
    calibration_tokens: 8192
    decode: {contexts: [1024], batches: [1, 8], prefill: false, within: 5, max_turns: 7}
  smollm2-135m-recovered:
    <<: *model
    decode: none
    variants: [released, rank-192, q-k=v]
    train: {tokens: 20480}
tasks:
  wikitext:
    corpus: wikitext-2/test.txt
    holdout: {fraction: 0.25, max_bytes: 40000}
    tests:
      pass-key: {pass_key: [1024], depths: 5, trials: 2}
train: none
resources: {cpus: 1}
