# ResNet-101, to fine-tune from ImageNet weights as a classifier.
defaults:
  - resnet18
  - _self_

backbone: resnet101
pretrained: timm/resnet101.a1_in1k
