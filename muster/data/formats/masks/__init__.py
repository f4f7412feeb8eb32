"""Reads images with semantic masks: as image files in any encoding, or from COCO's annotations."""
