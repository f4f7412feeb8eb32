"""Model Garden's experiments under Muster.

`settings/` turns their config into a run's, without TensorFlow. `runtime/` calls their Task.
"""

from muster.tasks.garden.task import Garden

__all__ = ["Garden"]
