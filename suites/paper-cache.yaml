# The cache table of arXiv 2606.04032, measured from allocated tensors at its 300M shape.
# Nothing is trained. It needs 5 GB of memory. The paper's "32K" is 32,000 tokens.
name: paper-cache
variants: [mha, q-k=v, q=k-v, q=k=v, gqa-4, mqa, q-gqa-4, q-mqa]
scales: [paper-300m]
tasks: none
decode: {contexts: [32000], batches: [1], precision: bfloat16, turns: 1, prefill: false}
