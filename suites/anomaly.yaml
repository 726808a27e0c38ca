# Set anomaly on Fashion-MNIST, with ResNet-18 features. About 10 minutes on two cores.
# MHA's accuracy is 0.922, where chance is 0.1.
# For a local copy: --set tasks.fashion.dataset=FOLDER
name: anomaly
variants: [mha, q=k-v, q=k-v+, q-k=v, q=k=v, q=k=v+]
seeds: [0, 1, 2]
scales:
  small: {layers: 2, width: 64, heads: 4}
tasks:
  fashion:
    kind: set-anomaly
    dataset: fashion-mnist
    features: microsoft/resnet-18
    feature_size: 64
    max_images: 10000
train: {epochs: 5, batch: 64, lr: 2e-3}
