"""Panoptic segmentation: instances of things, and regions of stuff."""

from muster.tasks.panoptic import sources, task

__all__ = ["sources", "task"]
