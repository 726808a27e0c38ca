# A search for learning rates and seeds, from format 0003 on.
name: search
variants: [mha, q-mqa, {name: packed, kind: q-mqa, cache: int8}]
seeds: {within: 0.01, max: 6}
scales:
  tiny: {layers: 1, width: 8, heads: 2, ffn: 8, context: 16}
tasks:
  text: {kind: language, corpus: corpus.txt}
train: {steps: 6, batch: 4, lr: auto}
resources: {device: cpu, cpus: 1}
