# A qkvbench suite. `qkvbench plan` shows what it costs, and `qkvbench run` runs what is missing.
name: starter

# A variant is a name, or a mapping of settings.
variants:
  - mha
  - gqa-2
  - q-k=v
  - mla
  # - {name: local, kv_heads: 2, share: kv, window: 32}
  # - {name: mix, layers: [kda, mla]}
baseline: mha             # the others are compared with it, seed by seed
seeds: [0, 1, 2, 3, 4, 5] # or {within: 1, max: 12}: add seeds until each interval is within ±1%
# match: parameters       # the baseline's parameter count for all; also cache, or a list of both
# plugins: [my_mixer.py]  # variants of your own

scales:                   # or presets: [paper-300m, paper-1.2b]
  tiny: {layers: 2, width: 64, heads: 4, context: 64}
  # `convolution: 4` in a scale gives every variant the same short convolution.

tasks:                    # none: costs and timings only
  code:
    kind: language
    corpus: "builtin:python"      # or a text file, a folder or a glob, relative to this file
    tokenizer: bytes
    holdout: {max_bytes: 65536}   # 5% each for validation and test, up to this size

train:
  recipe: modern          # Muon; `classic` is AdamW with a cosine decay
  steps: 300
  batch: 16               # sequences in an optimiser step
  # lr: auto              # each variant finds its own learning rate; a list is a sweep

decode:                   # none: no timing
  contexts: [512, 2048]
  batches: [1, 8]
