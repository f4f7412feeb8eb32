# mask_rcnn_r18 with a semantic head.
defaults:
  - mask_rcnn_r18
  - panoptic_fpn
  - _self_

semantic_channels: 64
semantic_groups: 16
