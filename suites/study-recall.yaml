# The two recurrent mixers that had not learnt recall in study-families, with four times the steps,
# at the learning rate that was selected there. This suite was added after that result was seen.
name: study-recall
variants: [mha, gated-deltanet, mamba2]
match: parameters
seeds: [0, 1, 2]
tasks:
  recall: {kind: recall, pairs: [4, 8, 16], symbols: 64}
train: {recipe: modern, steps: 800, batch: 16, lr: 0.02}
scales:
  small-conv4: {layers: 2, width: 64, heads: 4, context: 64, convolution: 4}
resources: {cpus: 1}
