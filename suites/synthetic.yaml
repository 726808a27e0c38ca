# The five list tasks of arXiv 2606.04032 at one small size. About 10 minutes on two cores.
name: synthetic
variants: [mha, q=k-v, q=k-v+, q-k=v, q=k=v, q=k=v+]
seeds: [0, 1, 2]
scales:
  small: {layers: 2, width: 64, heads: 4, style: gpt2}
tasks:
  reverse: {kind: synthetic, problem: reverse, length: 16}
  sort: {kind: synthetic, problem: sort, length: 16}
  sub: {kind: synthetic, problem: sub, length: 16}
  swap: {kind: synthetic, problem: swap, length: 16}
  copy: {kind: synthetic, problem: copy, length: 16}
train: {steps: 400, batch: 64, lr: 3e-3}
