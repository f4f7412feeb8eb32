"""Semantic segmentation: a class for each pixel."""

from muster.tasks.semantic import serving, sources, task

__all__ = ["serving", "sources", "task"]
