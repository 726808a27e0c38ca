# A released model's runs, from format 0003 on. The folder `model` is among each format's files.
name: shrinking
variants:
  - released
  - {name: int4, cache: int4}
  - {name: stream, window: 8, sinks: 2, cache: int8}
  - {name: half, kind: low-rank, rank: 16}
  - local-global
  - q-k=v
  - mqa
scales:
  converted:
    {model: model, context: 96, calibration_tokens: 384,
     decode: {contexts: [32], batches: [1], turns: 1, memory: 100kB, max_batch: 4}}
  recovered:
    {model: model, context: 96, calibration_tokens: 384, variants: [released, mqa],
     train: {steps: 2}}
tasks:
  text:
    corpus: corpus.txt
    tests:
      keys: {pass_key: [96], depths: 2, trials: 1}
train: none
resources: {device: cpu, cpus: 1}
