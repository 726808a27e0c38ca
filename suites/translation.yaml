# English to German on Multi30k (Elliott, Frank, Sima'an and Specia, 2016).
# MHA reaches 30.6 BLEU with seed 0.
# Put its files, from github.com/multi30k/dataset, in a folder `multi30k`: beside this file,
# or in the current folder if the suite is run by its name.
name: translation
variants: [mha, q-k=v]
scales:
  small: {layers: 2, width: 128, heads: 4, ffn: 256, context: 96, style: original}
tasks:
  multi30k:
    kind: translation
    corpus: [multi30k/train.en.gz, multi30k/train.de.gz]
    validation: [multi30k/val.en.gz, multi30k/val.de.gz]
    test: [multi30k/test.en.gz, multi30k/test.de.gz]
    bpe_size: 3000
train: {steps: 3000, batch: 64, micro_batch: 32, lr: 2e-3, warmup: 300, dropout: 0.1}
