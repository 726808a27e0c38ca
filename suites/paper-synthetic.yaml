# The list tasks of arXiv 2606.04032 at full size: 3,240 jobs. The paper averages over the scales
# and lengths. Its set size, batch and style are our reading of the authors' code.
name: paper-synthetic
variants: [mha, q=k-v, q=k-v+, q-k=v, q=k=v, q=k=v+]
seeds: [0, 1, 2]
scales:
  w32-l2-h2: {width: 32, layers: 2, heads: 2, style: original}
  w32-l2-h4: {width: 32, layers: 2, heads: 4, style: original}
  w32-l4-h2: {width: 32, layers: 4, heads: 2, style: original}
  w32-l4-h4: {width: 32, layers: 4, heads: 4, style: original}
  w64-l2-h2: {width: 64, layers: 2, heads: 2, style: original}
  w64-l2-h4: {width: 64, layers: 2, heads: 4, style: original}
  w64-l4-h2: {width: 64, layers: 4, heads: 2, style: original}
  w64-l4-h4: {width: 64, layers: 4, heads: 4, style: original}
  w256-l2-h2: {width: 256, layers: 2, heads: 2, style: original}
  w256-l2-h4: {width: 256, layers: 2, heads: 4, style: original}
  w256-l4-h2: {width: 256, layers: 4, heads: 2, style: original}
  w256-l4-h4: {width: 256, layers: 4, heads: 4, style: original}
tasks:
  reverse-16: {kind: synthetic, problem: reverse, length: 16}
  reverse-64: {kind: synthetic, problem: reverse, length: 64}
  reverse-128: {kind: synthetic, problem: reverse, length: 128}
  sort-16: {kind: synthetic, problem: sort, length: 16}
  sort-64: {kind: synthetic, problem: sort, length: 64}
  sort-128: {kind: synthetic, problem: sort, length: 128}
  sub-16: {kind: synthetic, problem: sub, length: 16}
  sub-64: {kind: synthetic, problem: sub, length: 64}
  sub-128: {kind: synthetic, problem: sub, length: 128}
  swap-16: {kind: synthetic, problem: swap, length: 16}
  swap-64: {kind: synthetic, problem: swap, length: 64}
  swap-128: {kind: synthetic, problem: swap, length: 128}
  copy-16: {kind: synthetic, problem: copy, length: 16}
  copy-64: {kind: synthetic, problem: copy, length: 64}
  copy-128: {kind: synthetic, problem: copy, length: 128}
train: {epochs: 2, batch: 128, lr: 1e-3, clip: 5, betas: [0.9, 0.999], weight_decay: 0}
