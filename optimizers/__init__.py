"""The built-in optimizers and schedules."""

from muster.optimizers import addons, layerwise, schedules, standard

__all__ = ["addons", "layerwise", "schedules", "standard"]
