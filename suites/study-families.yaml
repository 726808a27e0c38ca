# Every family on equal terms: the same parameters, the same convolution, and each at its own
# learning rate. The settings put most of them near a half or a quarter of MHA's cache.
#
# The comparisons are each variant against mha, and against gqa-2 or mqa, whichever has its cache.
name: study-families
variants:
  - mha
  - gated
  # About a half, or a little more
  - gqa-2
  - q-k=v
  - cla-2
  - local-global
  - mamba2
  - hybrid-deltanet
  # About a quarter
  - mqa
  - {name: mla-24, kind: mla, latent: 24}
  - dsa
  - gta-2
  - swa
  - gated-deltanet
  - kda
  - lightning
  - linear
match: parameters
seeds: [0, 1, 2, 3, 4]
tasks:
  code: {kind: language, corpus: "builtin:python", tokenizer: bytes, holdout: {max_bytes: 65536}}
  recall: {kind: recall, pairs: [4, 8, 16], symbols: 64, train: {steps: 200}}
train: {recipe: modern, steps: 300, batch: 16, lr: auto}
scales:
  small-conv4: {layers: 2, width: 64, heads: 4, context: 64, convolution: 4}
