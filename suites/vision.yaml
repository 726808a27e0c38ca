# A small ViT on the whole of Fashion-MNIST. About 20 minutes on two cores.
# MHA's accuracy is 0.888, and the paper's is 0.887.
# For a local copy: --set tasks.fashion.dataset=FOLDER
name: vision
variants: [mha, q=k-v, q=k-v+, q-k=v, q=k=v, q=k=v+]
scales:
  small: {layers: 2, width: 64, heads: 4}
tasks:
  fashion: {kind: images, dataset: fashion-mnist, patch: 7}
train: {steps: 7000, batch: 128, lr: 3e-3}
