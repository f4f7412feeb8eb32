# @package _global_
# For a few hundred to a few thousand of your own images: a linear probe on DINOv2. Add data.path.
# Source: Muster's own search on holdouts, where rates from 1e-4 to 1e-2 scored alike.
defaults:
  - override /task: classification
  - override /model: dinov2_small
  - override /optimizer: adamw
  - _self_

model:
  linear_probe: true
optimizer:
  learning_rate: 3.0e-3
trainer:
  epochs: 50
  step_limits: [500, 20000]
  batch_size: 64
  eval_batch_size: 16
  log_every: 100
