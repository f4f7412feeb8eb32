# @package _global_
# For a few hundred to a few thousand of your own images: an anchor-free detector. Add data.path.
# Source: Muster's own searches, on holdouts.
defaults:
  - override /task: detection
  - override /model: anchor_free_r18
  - override /optimizer: adamw
  - _self_

data:
  object_size: 16
optimizer:
  learning_rate: 1.0e-3
  weight_decay: 0.05
trainer:
  epochs: 40
  step_limits: [600, 30000]
  batch_size: 8
  average: ema
