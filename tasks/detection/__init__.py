"""Object detection. Boxes are (ymin, xmin, ymax, xmax) in pixels throughout."""

from muster.tasks.detection import sources, task

__all__ = ["sources", "task"]
