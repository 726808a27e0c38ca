# Multi-query associative recall. Two layers with a window of 8 reach 14 tokens back.
# With four heads of 16 in place of one of 64, MHA does not learn it in this budget.
name: recall
variants: [mha, {name: window-8, window: 8}]
seeds: [0, 1, 2]
scales:
  small: {layers: 2, width: 64, heads: 1, ffn: 64, context: 32, style: gpt2}
tasks:
  recall: {kind: recall, pairs: [2, 4, 8], symbols: 64}
train: {steps: 2000, batch: 64, lr: 2e-3}
