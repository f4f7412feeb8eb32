"""Reads, checks and translates an experiment's config. Nothing here loads TensorFlow."""
