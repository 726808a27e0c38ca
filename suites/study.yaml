# The study behind docs/findings.md and `qkvbench dashboard --example`.
# About an hour and a half on two cores.
name: study
variants:
  # The eight of arXiv 2606.04032
  - mha
  - gqa-2
  - mqa
  - q-k=v
  - q=k-v
  - q=k=v
  - q-gqa-2
  - q-mqa
  # The other families
  - swa
  - local-global
  - gated
  - mla
  - dsa
  - gated-deltanet
  - mamba2
  - linear
  - hybrid-deltanet
seeds: [0, 1, 2]
tasks:
  code: {kind: language, corpus: "builtin:python", tokenizer: bytes, holdout: {max_bytes: 131072}}
  recall: {kind: recall, pairs: [2, 4, 8], symbols: 64}
train: {steps: 500, batch: 8, lr: 4e-3}
decode: {contexts: [128, 4096], batches: [8], prefill: false}
scales:
  small:
    <<: &small {layers: 2, width: 64, heads: 4, context: 128, tasks: code}
    variants: &paper [mha, gqa-2, mqa, q-k=v, q=k-v, q=k=v, q-gqa-2, q-mqa]
    train: {lr: [2e-3, 4e-3, 8e-3]}
  large:
    <<: *small
    layers: 4
    width: 128
    variants: *paper
    train: {lr: [7.5e-4, 1.5e-3, 3e-3]}
  # The small shape again. Its MHA runs are those of `small`, and are not repeated.
  families:
    <<: *small
    variants: [mha, swa, local-global, gated, mla, dsa, gated-deltanet, mamba2, linear, hybrid-deltanet]
  # The paper's own layers have learned positions, where ours rotate.
  small-gpt2:
    <<: *small
    style: gpt2
    variants: [mha, q-k=v, q=k-v, q=k=v]
    train: {steps: 1000}
    decode: none
  # The recipe of recall.yaml. A window is a quarter of the context: 8 tokens.
  recall:
    layers: 2
    width: 64
    heads: 1
    ffn: 64
    context: 32
    style: gpt2
    tasks: recall
    variants: [mha, q-k=v, swa, mla, dsa, gated-deltanet, hybrid-deltanet]
    train: {steps: 2000, batch: 64, lr: 2e-3}
    decode: none
  # Large enough for memory to bound a step. Timed, not trained.
  timing:
    layers: 8
    width: 512
    heads: 8
    context: 2048
    tasks: none
    decode: {contexts: [1024, 4096], batches: [1, 8], prefill: false}
