# The image tasks of arXiv 2606.04032 at full size. The paper averages over the scales, patches and
# rates; here the rate is chosen on validation. Patches of 7 do not tile CIFAR's 32 pixels, so it
# gets 8. The batch, and set anomaly's epochs, are our choice. TinyImageNet has a suite of its own.
name: paper-vision
variants: [mha, q=k-v, q=k-v+, q-k=v, q=k=v, q=k=v+]
seeds: [0, 1, 2]
scales:
  w64-l2-h2: {width: 64, layers: 2, heads: 2, style: gpt2}
  w64-l2-h4: {width: 64, layers: 2, heads: 4, style: gpt2}
  w64-l4-h2: {width: 64, layers: 4, heads: 2, style: gpt2}
  w64-l4-h4: {width: 64, layers: 4, heads: 4, style: gpt2}
  w256-l2-h2: {width: 256, layers: 2, heads: 2, style: gpt2}
  w256-l2-h4: {width: 256, layers: 2, heads: 4, style: gpt2}
  w256-l4-h2: {width: 256, layers: 4, heads: 2, style: gpt2}
  w256-l4-h4: {width: 256, layers: 4, heads: 4, style: gpt2}
  w512-l2-h2: {width: 512, layers: 2, heads: 2, style: gpt2}
  w512-l2-h4: {width: 512, layers: 2, heads: 4, style: gpt2}
  w512-l4-h2: {width: 512, layers: 4, heads: 2, style: gpt2}
  w512-l4-h4: {width: 512, layers: 4, heads: 4, style: gpt2}
tasks:
  mnist-4: {kind: images, dataset: mnist, patch: 4}
  mnist-7: {kind: images, dataset: mnist, patch: 7}
  fashion-4: {kind: images, dataset: fashion-mnist, patch: 4}
  fashion-7: {kind: images, dataset: fashion-mnist, patch: 7}
  cifar-10-4: {kind: images, dataset: cifar-10, patch: 4, train: {epochs: 40}}
  cifar-10-8: {kind: images, dataset: cifar-10, patch: 8, train: {epochs: 40}}
  cifar-100-4: {kind: images, dataset: cifar-100, patch: 4, train: {epochs: 50}}
  cifar-100-8: {kind: images, dataset: cifar-100, patch: 8, train: {epochs: 50}}
  anomaly: {kind: set-anomaly, dataset: cifar-100, features: microsoft/resnet-34}
train: {epochs: 20, batch: 128, lr: [1e-3, 1e-4]}
