"""Image classification."""

from muster.tasks.classification import sources, task

__all__ = ["sources", "task"]
