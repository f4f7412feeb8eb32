"""Video classification. A clip is [frames, height, width, 3] of uint8 throughout."""

from muster.tasks.video import sources, task

__all__ = ["sources", "task"]
