# @package _global_
# EfficientDet-D6 at its published size, from random weights.
defaults:
  - efficientdet
  - _self_

model:
  backbone: efficientnet_b6
  channels: 384
  neck_depth: 8
  head_depth: 5
  max_level: 7
  anchor_scale: 4.0
  fusion: sum
data:
  image_size: 1280
