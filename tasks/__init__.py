"""The built-in tasks, with their data sources."""

from muster.tasks import detection

__all__ = ["detection"]
