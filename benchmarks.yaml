# The default suite: the eight variants of arXiv 2606.04032, small enough for a laptop.
# Of two shapes that take as long, context 64 gave K=V's gap half the spread between seeds that
# context 128 gave. To narrow the intervals: --set "seeds={within: 1, max: 15}".
name: quick
variants: [mha, gqa-2, mqa, q-k=v, q=k-v, q=k=v, q-gqa-2, q-mqa]
baseline: mha
seeds: [0, 1, 2, 3, 4, 5]
scales:
  tiny: {layers: 2, width: 64, heads: 4, context: 64}
tasks:
  code: {kind: language, corpus: "builtin:python", tokenizer: bytes, holdout: {max_bytes: 65536}}
train: {recipe: modern, steps: 300, batch: 16}
decode: {contexts: [1024], batches: [1, 8], turns: 3, max_turns: 6}
