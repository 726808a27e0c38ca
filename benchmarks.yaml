# The default suite: the eight variants of arXiv 2606.04032, small enough for a laptop.
name: quick
variants: [mha, gqa-2, mqa, q-k=v, q=k-v, q=k=v, q-gqa-2, q-mqa]
baseline: mha
seeds: [0, 1, 2]
scales:
  tiny: {layers: 2, width: 64, heads: 4, context: 128}
tasks:
  code: {kind: language, corpus: "builtin:python", tokenizer: bytes, holdout: {max_bytes: 131072}}
# With fewer steps, seeds differ so much that hardly any difference is resolved.
train: {steps: 400, batch: 16, lr: 5e-3}
decode: {contexts: [1024], batches: [1, 8], turns: 3}
