# The paper's variants (arXiv 2606.04032) from scratch, with seeds until each interval is within ±1%.
# With the other study-* suites, it is behind docs/findings.md and `dashboard --example`.
#
# The comparisons are each variant against mha, q-k=v against q=k-v, gqa-2 and mqa, q=k=v against
# q-k=v, and each variant's gap with a convolution against its gap without one.
name: study
variants: [mha, gqa-2, mqa, q-k=v, q=k-v, q=k=v, q-gqa-2, q-mqa]
seeds: {within: 1, max: 15}
tasks:
  code: {kind: language, corpus: "builtin:python", tokenizer: bytes, holdout: {max_bytes: 65536}}
train: {recipe: modern, steps: 300, batch: 16, lr: auto}
scales:
  small:
    <<: &small {layers: 2, width: 64, heads: 4, context: 64}
    decode: {contexts: [1024, 4096], batches: [8], prefill: false, within: 5, max_turns: 10}
  # If Q=K=V only fails to find the previous token, a convolution over two tokens should be enough.
  small-conv2:
    <<: *small
    convolution: 2
    variants: [mha, q-k=v, q=k=v]
  small-conv4:
    <<: *small
    convolution: 4
    variants: [mha, q-k=v, q=k-v, q=k=v]
