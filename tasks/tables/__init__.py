"""Tables for `task=supervised`: their source, their encoding, regression metrics and serving."""

from muster.tasks.tables import sources

__all__ = ["sources"]
