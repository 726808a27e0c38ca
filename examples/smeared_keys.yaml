name: smeared-keys
plugins: [smeared_keys.py]
variants: [mqa, smeared-keys, {name: smeared-4, kind: smeared-keys, taps: 4}]
seeds: [0, 1, 2]
scales:
  tiny: {layers: 2, width: 64, heads: 4, context: 128}
tasks:
  code: {kind: language, corpus: "builtin:python", holdout: {max_bytes: 131072}}
train: {steps: 400, batch: 16, lr: 5e-3}
decode: {contexts: [2048], batches: [8]}
