# The paper's variants at three sizes, with a budget that grows with the size, and with the paper's
# own kind of layer. The runs at `small` are the first of those in study.yaml, and are not repeated.
#
# The comparisons are each variant against mha, and the slope of that gap over the three sizes.
name: study-scales
variants: [mha, gqa-2, mqa, q-k=v, q=k-v, q=k=v, q-gqa-2, q-mqa]
seeds: [0, 1, 2, 3, 4, 5]
tasks:
  code: {kind: language, corpus: "builtin:python", tokenizer: bytes, holdout: {max_bytes: 65536}}
train: {recipe: modern, steps: 300, batch: 16, lr: auto}
scales:
  tiny: {layers: 2, width: 32, heads: 4, context: 64, train: {steps: 200}}
  small: {layers: 2, width: 64, heads: 4, context: 64}
  medium: {layers: 3, width: 96, heads: 4, context: 64, train: {steps: 450}}
  # Learned positions, LayerNorm and GELU, where the others have RoPE, RMSNorm and SwiGLU.
  small-gpt2:
    layers: 2
    width: 64
    heads: 4
    context: 64
    style: gpt2
    variants: [mha, gqa-2, mqa, q-k=v, q=k-v, q=k=v]
