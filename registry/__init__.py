"""Components by name, and the settings that their signatures declare."""

from muster.registry import register

__all__ = ["register"]
