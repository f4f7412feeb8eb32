# @package _global_
# EfficientDet-D5 at its published size, from random weights.
defaults:
  - efficientdet
  - _self_

model:
  backbone: efficientnet_b5
  channels: 288
  neck_depth: 7
  head_depth: 4
  max_level: 7
  anchor_scale: 4.0
data:
  image_size: 1280
