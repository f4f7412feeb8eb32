"""Classification of texts, or of pairs of texts."""

from muster.tasks.text import serving, sources, task

__all__ = ["serving", "sources", "task"]
