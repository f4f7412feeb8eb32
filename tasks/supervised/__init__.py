"""Any Keras model, on arrays or a `tf.data.Dataset`."""

from muster.tasks.supervised import named, sources, task

__all__ = ["named", "serving", "sources", "task"]
