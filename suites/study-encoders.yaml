# The paper's encoders, with and without the position term (+), on its list tasks and Fashion-MNIST.
# The scale `lists` has the paper's layer and optimiser, and the smallest shape of its grid. There MHA
# did not learn two of the tasks, so `lists-wider` was added, with the recipe of synthetic.yaml.
#
# The comparisons are each variant against mha, and each + variant against the one without the term.
name: study-encoders
variants: [mha, q=k-v, q=k-v+, q-k=v, q=k=v, q=k=v+]
seeds: [0, 1, 2, 3]
scales:
  lists:
    layers: 2
    width: 32
    heads: 2
    style: original
    tasks: [reverse, sort, sub, swap, copy]
    train: {steps: 400, batch: 64, lr: 1e-3, clip: 5, betas: [0.9, 0.999], weight_decay: 0}
  lists-wider:
    layers: 2
    width: 64
    heads: 4
    style: gpt2
    tasks: [reverse, sort, swap]
    train: {steps: 200, batch: 64, lr: 3e-3}
  images:
    layers: 2
    width: 64
    heads: 4
    style: gpt2
    tasks: fashion
    train: {epochs: 1, batch: 64, lr: 3e-3}
tasks:
  reverse: {kind: synthetic, problem: reverse, length: 16}
  sort: {kind: synthetic, problem: sort, length: 16}
  sub: {kind: synthetic, problem: sub, length: 16}
  swap: {kind: synthetic, problem: swap, length: 16}
  copy: {kind: synthetic, problem: copy, length: 16}
  # For a local copy: --set tasks.fashion.dataset=FOLDER
  fashion: {kind: images, dataset: fashion-mnist, patch: 7}
resources: {cpus: 1}
