name: cache-methods
plugins: [row_min_max.py, fading_attention.py]
variants:
  - released
  - int4
  - min-max4
  - {name: h2o, keep: 128, evict: h2o}
  - {name: fading, keep: 128, evict: {name: fading, half_life: 32}}
  - {name: both, cache: min-max4, recent: 16, sinks: 4, keep: 128, evict: fading}
scales:
  smol: {model: HuggingFaceTB/SmolLM2-135M, context: 512}
tasks:
  code: {kind: language, corpus: "builtin:python", holdout: {max_bytes: 8192}}
train: none
decode: none
