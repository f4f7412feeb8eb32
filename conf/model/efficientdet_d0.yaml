# @package _global_
# EfficientDet-D0 at its published size, from random weights.
defaults:
  - efficientdet
  - _self_

model:
  backbone: efficientnet_b0
  channels: 64
  neck_depth: 3
  head_depth: 3
  max_level: 7
  anchor_scale: 4.0
data:
  image_size: 512
