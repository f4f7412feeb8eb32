# A BiFPN on ResNet-18, to fine-tune from ImageNet weights, on a CPU if need be.
defaults:
  - efficientdet
  - _self_

backbone: resnet18
pretrained: timm/resnet18.a1_in1k
frozen_level: 3
frozen_batch_norm: true
channels: 64
head_depth: 2
