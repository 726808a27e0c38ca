# One larger step: 1.82M parameters at context 256, on 2M tokens, with heads of 48 numbers.
#
# The comparisons are each design against mha. Before this ran, the trend of study-scales predicted
# these changes in perplexity: gqa-2 -1.5% (-5.3 to +2.3), mqa -0.7% (-4.6 to +3.2), and
# q-k=v -1.6% (-4.3 to +1.1). A prediction holds if the measured change lies in its interval.
name: study-larger
variants: [mha, gqa-2, mqa, q-k=v]
seeds: [0, 1, 2, 3]
scales:
  large: {layers: 4, width: 192, heads: 4, context: 256}
tasks:
  code: {kind: language, corpus: "builtin:python", tokenizer: bytes, holdout: {max_bytes: 65536}}
train: {recipe: modern, tokens: 2e6, batch: 16, micro_batch: 4}
resources: {cpus: 1}
