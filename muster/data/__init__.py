"""Readers of users' files, splits, and the input pipeline. None of it needs TensorFlow."""
