# RetinaNet at its published size, from ImageNet weights.
defaults:
  - retinanet
  - _self_

backbone: resnet50
pretrained: timm/resnet50.a1_in1k
frozen_level: 1
frozen_batch_norm: true
channels: 256
head_depth: 4
max_level: 7
anchor_scale: 4.0
