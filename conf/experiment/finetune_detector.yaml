# @package _global_
# For a few hundred to a few thousand of your own images: an anchor-free detector. Add data.path.
# Source: Muster's own search of the learning rate multiplier and the frozen levels, on a holdout.
# The augmentation follows common practice for small data sets.
defaults:
  - override /task: detection
  - override /model: anchor_free_r18
  - override /optimizer: adamw
  - _self_

task:
  transforms:
    - {name: mosaic, scale: [0.7, 1.3], probability: 0.5, until: 0.75}
    - {name: color_jitter, strength: 0.2}
    - auto
model:
  frozen_level: 2
  backbone_lr_scale: 0.25
data:
  object_size: 16
optimizer:
  learning_rate: 2.0e-3
  weight_decay: 0.05
trainer:
  epochs: 40
  step_limits: [600, 30000]
  batch_size: 8
  average: ema
