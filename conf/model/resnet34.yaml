# ResNet-34, to fine-tune from ImageNet weights as a classifier.
defaults:
  - resnet18
  - _self_

backbone: resnet34
pretrained: timm/resnet34.a1_in1k
