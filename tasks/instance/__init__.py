"""Instance segmentation with Mask R-CNN."""

from muster.tasks.instance import sources, task

__all__ = ["sources", "task"]
