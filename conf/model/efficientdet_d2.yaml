# @package _global_
# EfficientDet-D2 at its published size, from random weights.
defaults:
  - efficientdet
  - _self_

model:
  backbone: efficientnet_b2
  channels: 112
  neck_depth: 5
  head_depth: 3
  max_level: 7
  anchor_scale: 4.0
data:
  image_size: 768
