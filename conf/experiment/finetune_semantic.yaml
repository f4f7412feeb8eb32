# @package _global_
# For a few hundred to a few thousand of your own images: a U-Net decoder on DINOv2, whose last three
# blocks are trained too. Add data.path.
# Source: common practice for small data sets. Without class weights, rare classes are not learnt.
defaults:
  - override /task: semantic
  - override /model: unet
  - override /optimizer: adamw
  - _self_

precision: mixed
task:
  dice_weight: 1.0
  class_weights: sqrt_balanced
  scale_jitter: [0.9, 1.3]
model:
  backbone: dinov2_small
  pretrained: facebook/dinov2-small
  frozen_level: 4
  backbone_lr_scale: 0.03
  channels: 48
  min_level: 2
data:
  min_size: 448
optimizer:
  learning_rate: 3.0e-3
  weight_decay: 0.02
trainer:
  epochs: 5
  step_limits: [500, 30000]
  batch_size: 4
