# @package _global_
# For a few hundred to a few thousand of your own images: a U-Net on ResNet-18. Add data.path.
# Source: common practice for small data sets.
defaults:
  - override /task: semantic
  - override /model: unet
  - override /optimizer: adamw
  - _self_

precision: mixed
task:
  dice_weight: 1.0
  transforms:
    - auto
    - {name: color_jitter, strength: 0.25}
model:
  backbone: resnet18
  pretrained: timm/resnet18.a1_in1k
  frozen_level: 1
  backbone_lr_scale: 0.3
data:
  min_size: 320
optimizer:
  learning_rate: 4.0e-3
  weight_decay: 0.02
trainer:
  epochs: 15
  step_limits: [600, 30000]
  batch_size: 6
  average: ema
