# The parameters, MACs and cache sizes of arXiv 2606.04032, for `qkvbench plan`. Nothing runs.
name: paper-costs
variants: [mha, q-k=v, q=k-v, q=k=v, gqa-4, gqa-8, mqa, q-gqa-4, q-gqa-8, q-mqa]
scales: [paper-300m, paper-1.2b]
tasks: none
decode: none
