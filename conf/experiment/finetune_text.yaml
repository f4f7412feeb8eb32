# @package _global_
# For a few hundred to a few hundred thousand of your own English texts: MiniLM. Add data.path.
# Source: common practice for fine-tuning small encoders.
defaults:
  - override /task: text
  - override /model: minilm
  - override /optimizer: adamw
  - _self_

precision: mixed
task:
  label_smoothing: 0.1
model:
  frozen_level: 1
  backbone_lr_scale: 0.05
optimizer:
  learning_rate: 3.0e-3
  weight_decay: 0.01
schedule:
  warmup_steps: 100
trainer:
  epochs: 5
  step_limits: [300, 20000]
  batch_size: 32
  clip_norm: 1.0
