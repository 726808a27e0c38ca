# Decode speed at a shape where memory bounds the step. Nothing is trained.
# Run it on an idle machine. The comparisons are each variant against mha.
name: study-speed
variants:
  - mha
  - {name: mha-int8, cache: int8}
  - q-k=v
  - cla-2
  - local-global
  - hybrid-deltanet
  - gqa-2
  - gta-2
  - dsa
  - mla
  - mqa
  - swa
  - q-mqa
  - mamba2
  - gated-deltanet
scales:
  timing: {layers: 8, width: 512, heads: 8, context: 2048, vocab: 8192}
tasks: none
decode: {contexts: [4096], batches: [1, 8], memory: 1GiB, max_batch: 1024, prefill: false, within: 5, max_turns: 10}
