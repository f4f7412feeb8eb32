# @package _global_
# EfficientDet-D1 at its published size, from random weights.
defaults:
  - efficientdet
  - _self_

model:
  backbone: efficientnet_b1
  channels: 88
  neck_depth: 4
  head_depth: 3
  max_level: 7
  anchor_scale: 4.0
data:
  image_size: 640
