# ResNet-50, to fine-tune from ImageNet weights as a classifier.
defaults:
  - resnet18
  - _self_

backbone: resnet50
pretrained: timm/resnet50.a1_in1k
