# mask_rcnn_r50 with a semantic head.
defaults:
  - mask_rcnn_r50
  - panoptic_fpn
  - _self_

semantic_channels: 128
semantic_groups: 32
