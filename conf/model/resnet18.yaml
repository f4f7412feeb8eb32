# ResNet-18, to fine-tune from ImageNet weights as a classifier.
defaults:
  - image_classifier
  - _self_

backbone: resnet18
pretrained: timm/resnet18.a1_in1k
frozen_level: 3
frozen_batch_norm: true
backbone_lr_scale: 0.2
