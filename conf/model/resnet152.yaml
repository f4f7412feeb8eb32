# ResNet-152, to fine-tune from ImageNet weights as a classifier.
defaults:
  - resnet18
  - _self_

backbone: resnet152
pretrained: timm/resnet152.a1_in1k
