# TinyImageNet as in arXiv 2606.04032, which probably used ViT-B/16 at 224 pixels. The recipe is our
# choice. The prepared images take 17 GB of disk, and twice that while they are prepared.
name: paper-tiny-imagenet
variants: [mha, q=k-v, q=k=v]
seeds: [0, 1, 2]
scales:
  vit-b: {layers: 12, width: 768, heads: 12, style: gpt2}
tasks:
  tiny-imagenet: {kind: images, dataset: tiny-imagenet, size: 224, patch: 16}
train: {epochs: 20, batch: 128, lr: 1e-4, dropout: 0.1}
