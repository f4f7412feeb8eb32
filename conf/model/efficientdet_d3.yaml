# @package _global_
# EfficientDet-D3 at its published size, from random weights.
defaults:
  - efficientdet
  - _self_

model:
  backbone: efficientnet_b3
  channels: 160
  neck_depth: 6
  head_depth: 4
  max_level: 7
  anchor_scale: 4.0
data:
  image_size: 896
